"""Gives the rights of a task on this node."""

from functools import cached_property

from bidwire_node.engines.confinement import confined_view, task_user
from bidwire_node.engines.rights import Rights
from bidwire_node.keeper.protocol import Staged
from bidwire_node.keeper.view import View
from bidwire_node.settings import NodeSettings


class NodeRights:
    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings

    @cached_property
    def _view(self) -> View:
        return confined_view(self._settings)

    def of_job(self, confined: bool) -> Rights:
        user = task_user(self._settings, confined)
        return Rights(user.pw_name if user else None, self._view if confined else None)

    def of_attempt(self, staged: Staged) -> Rights:
        """Its user may be that of an earlier agent's flags."""
        return Rights(staged.user, self._view if staged.confined else None)
