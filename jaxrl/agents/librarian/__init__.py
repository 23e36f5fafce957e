"""The controller of a module library, with the networks that only it uses."""

from jaxrl.agents.librarian.agent import Librarian as Librarian
