"""The servers that are alive and hold the present weights, and which of them has which group. No torch."""

import itertools
import threading
from collections.abc import Callable, Collection, Sequence

from vlm_grpo.findings import Finding
from vlm_grpo.rollout.vllm.remote import Remote

_MAX_SESSIONS = 100_000  # the gateway's clients can name any number


class Pool:
    """Safe to use from several threads."""

    def __init__(self, servers: Sequence[Remote], report: Callable[[Finding], None], first: int = 0) -> None:
        self.servers = list(servers)
        self.live: list[Remote] = []
        self._report = report
        self._session_turns, self._other_turns = itertools.count(first), itertools.count()
        self._homes: dict[str, Remote] = {}
        self._lock = threading.Lock()

    def admit(self, urls: Collection[str]) -> None:
        with self._lock:
            self.live = [server for server in self.servers if server.url in urls]
            self._homes.clear()  # a sync has emptied the caches that made them homes

    def server_for(self, session: str | None) -> Remote | None:
        """The same for one session, while it lives. New sessions take turns, and so do requests without one."""
        with self._lock:
            if not self.live:
                return None
            home = self._homes.get(session or "")
            if home not in self.live:
                turn = next(self._session_turns if session else self._other_turns)
                home = self.live[turn % len(self.live)]
                if session and len(self._homes) < _MAX_SESSIONS:
                    self._homes[session] = home
            return home

    def drop_if_dead(self, server: Remote) -> bool:
        """After a failed request. The last server stays, since trying it again is the only hope."""
        if server in self.live and server.is_healthy():
            return False
        with self._lock:
            if self.live == [server]:
                return False
            self.live = [other for other in self.live if other is not server]
            self.report_lost(server)
        return True

    def report_lost(self, server: Remote) -> None:
        message = f"The server at {server.url} does not answer, so the others take its work."
        fix = "Read its log and start it again. It rejoins at the next sync."
        self._report(Finding("warning", "vllm-server-dropped", message, fix))
