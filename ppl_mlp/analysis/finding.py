"""The former `Finding`, until its last callers use `ppl_mlp.findings`."""

from ppl_mlp import findings
from ppl_mlp.findings import Verdict as Verdict


def Finding(verdict: str, text: str) -> findings.Finding:
    return findings.Finding.fault("verbatim", grave=verdict == "unreliable", text=text)
