"""The spec in a run, bundle or checkpoint of format 1 or 2."""

from coldrank.spec import Spec


def spec_of_version_2(spec: Spec) -> Spec:
    """Its keys are hashes of text with the accents as they were written, and cannot be made anew."""
    return spec.model_copy(update={"data": spec.data.model_copy(update={"exact_accents": True})})
