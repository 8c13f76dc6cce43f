"""Takes out of a text what changes between two starts of one job: times, hosts and job ids."""

from __future__ import annotations

import re

from safestep import job

_DATE = r"20\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d"
_TIME = r"[0-2]\d[-_:.h]?[0-5]\d(?:[-_:.m]?[0-5]\d(?:[-_.]\d{3,6})?)?"
_UNIX_TIME = r"[12]\d{9}(?:\d{3}|\.\d+)?"
# As TensorBoard's default folder has it.
_MONTH_AND_TIME = rf"[A-Z][a-z]{{2}}[0-3]\d[-_]{_TIME}"
# A date without a time may select the data, so it stays in a setting.
_MOMENT = re.compile(rf"(?<!\d)(?:{_DATE}[-_/T ]?{_TIME}|{_UNIX_TIME}|{_MONTH_AND_TIME})(?!\d)")
_DAY = re.compile(rf"(?<!\d){_DATE}(?!\d)")
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/@\s]*@|\?\S*")
_PORT = re.compile(r"(?<=[a-z\d\]]):\d{4,5}(?=/|$)")


class Volatile:
    """Replaces each such part with ``*``."""

    def __init__(self) -> None:
        facts = job.identity()
        # The second part of a Slurm array's id is the task, which does tell jobs apart.
        words = [(facts["job_id"] or "").partition("_")[0], facts["host"] or ""]
        self._words = [
            (word, re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"))
            for word in words
            if re.search(r"\d", word)
        ]

    def in_row(self, text: str) -> str:
        """Quick enough for a million paths on a disk that is named after the job."""
        for word, pattern in self._words:
            if word in text and "/" in text and len(word) > 2:
                text = pattern.sub("*", text)
        return text

    def in_setting(self, text: str) -> str:
        if "://" in text:
            text = _PORT.sub("", _LOGIN_OR_QUERY.sub("", text))
        for word, pattern in self._words:
            # A short id is as likely to be the value of some setting.
            if len(word) > 4 or (len(word) > 2 and "/" in text):
                text = pattern.sub("*", text)
        return _MOMENT.sub(lambda found: "*/*" if "/" in found[0] else "*", text)

    def in_folder(self, path: str) -> str:
        return _DAY.sub("*", self.in_setting(path))
