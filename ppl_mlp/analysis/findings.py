"""Until its last caller uses `ppl_mlp.findings`."""

from ppl_mlp.findings import Finding


def outside_support(site: str, share: float) -> Finding:
    return Finding.fault("outside_support", grave=True, site=site, share=share)
