"""The report's section on the cost of vectors."""

from rig import Rig

from coldrank.bench.tables import markdown


def content(rig: Rig) -> str:
    """Server CPU per request with a similarity of 768-wide vectors, flat out, at 1,000 of 100,000 items"""
    names = {"Without vectors": "cold-100k", "With a vector and a similarity": "cold-100k-vectors"}
    bodies = rig.bodies("cold-100k")
    ms = rig.medians({side: rig.cpu_ms(rig.warmed(rig.serve(name), bodies)) for side, name in names.items()})
    return markdown(tuple(ms), [[f"{each:.2f} ms, {each / ms['Without vectors']:.2f}x" for each in ms.values()]])
