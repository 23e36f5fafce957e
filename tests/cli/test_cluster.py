import pytest

from jaxrl.cli import main
from jaxrl.cli.cluster import warn_if_idle


@pytest.mark.parametrize(
    ("address", "number", "message"),
    [
        *((x, 0, "must be HOST:PORT") for x in ("localhost", "localhost:", ":1", "localhost:x")),
        ("localhost:65536", 0, "must be HOST:PORT"),
        ("localhost:1234", 2, "below 2"),
    ],
)
def test_a_bad_place_is_refused_before_anything_connects(
    address, number, message, capsys, tmp_path
):
    cluster = f"--coordinator {address} --num-processes 2 --process-id {number}".split()
    assert main(["resume", str(tmp_path), *cluster]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "node", "task", "own", "used"),
    [("1(x2)", 1, 0, 1, 1), ("4(x2),3", 2, 0, 1, 3), ("4(x2),3", 1, 0, 1, None),
     ("2", 0, 1, 1, None), ("1", 0, 0, 4, None)],
)  # fmt: skip
def test_idle_gpus_bring_one_warning_on_each_node(layout, node, task, own, used, capsys):
    values = {"GPUS_ON_NODE": 4, "STEP_TASKS_PER_NODE": layout, "NODEID": node, "LOCALID": task}
    warn_if_idle({f"SLURM_{name}": str(x) for name, x in values.items()}, own)
    said = capsys.readouterr().err
    assert f"Only {used} of this node's 4 GPUs" in said if used else not said
