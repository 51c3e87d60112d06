"""Keep a folder's reports current for as long as a watched program runs."""

import time
from collections.abc import Callable
from dataclasses import replace

from conformance.campaign.folder import Folder
from conformance.errors import BadInput
from conformance.findings.results import Outcome, Watched
from conformance.report import formats
from conformance.watching.command import Beside, Command
from conformance.watching.judging import Judge
from conformance.watching.reports import Reports

_POLL_SECONDS, _PUBLISH_SECONDS = 0.25, 10.0
# A command's processes may take a moment longer than it does.
_GRACE_SECONDS = 5.0
STILL_RUNNING = "the command had not ended when this was written"


class Session:
    def __init__(
        self,
        command: Command | Beside,
        reports: Reports,
        folder: Folder,
        blank: Outcome,
        say: Callable[[str], None],
    ) -> None:
        self._command, self._reports, self._folder, self._say = command, reports, folder, say
        self.outcome, self._backend = blank, blank.result.backend
        self._read_at = self._published_at = 0.0
        self._published: object = None
        self._has_complained = False

    def run(self, judge: Judge, replays_later: bool) -> Outcome:
        try:
            while self._command.status is None:
                self._pulse()
                if not (replays_later or self._command.signalled_at):
                    self._judge_next(judge)
                time.sleep(_POLL_SECONDS)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._read() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            while self._reports.waiting:
                self._judge_next(judge)
        finally:
            # Whatever has gone wrong here, the server goes on.
            self._command.wait()
            self._publish()
        return self.outcome

    def _judge_next(self, judge: Judge) -> None:
        if self._reports.waiting:
            case = self._reports.waiting.pop(0)
            self._say(f"Replaying a {case.finding.signature.invariant} finding")
            if first := judge.judge(case, self.outcome.result.vllm, self._pulse):
                self._reports.note_earlier(first, case)
            self._publish()

    def _read(self) -> bool:
        self._reports.read(self._command.signalled_at)
        self._read_at = time.monotonic()
        return self._reports.is_any_alive

    def _pulse(self) -> None:
        if time.monotonic() - self._read_at >= _POLL_SECONDS:
            self._read()
            is_due = self._read_at - self._published_at > _PUBLISH_SECONDS
            if is_due or self._published != self._state():
                self._publish()

    def _state(self) -> object:
        result = self._reports.result(self._backend)
        return len(result.findings), result.unproven, self._command.status

    def _publish(self) -> None:
        status, engines = self._command.status, self._reports.engines
        problem = None if engines else "no engine was seen to get a request"
        problem = (
            f"the command failed, with status {status}" if self._command.has_failed else problem
        )
        self.outcome = replace(
            self.outcome,
            result=self._reports.result(self._backend),
            problem=STILL_RUNNING if status is None else problem,
            watched=Watched(engines, status if isinstance(self._command, Command) else None),
        )
        self._published, self._published_at = self._state(), time.monotonic()
        try:
            self._folder.keep(self.outcome)
            formats.write_all(self.outcome, self._folder.path)
        except (BadInput, OSError) as error:
            self.outcome.problem = self.outcome.problem or f"the reports were not written: {error}"
            if not self._has_complained:
                self._has_complained = True
                self._say(f"warning: the reports were not written: {error}")
