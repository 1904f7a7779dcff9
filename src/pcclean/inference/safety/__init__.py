"""Rules that keep the networks from damaging a scan: what may be blended, and which displacements are plausible."""
