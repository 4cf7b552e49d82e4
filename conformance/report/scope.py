"""The entries under "Not checked" and "Partly checked"."""

from collections import defaultdict

from conformance.runs.feature_coverage import FeatureCoverage

_MOST_ALIKE = 4  # features that are listed one by one, though they have no case for the same reason


def entries(features: list[FeatureCoverage], status: str) -> list[list[FeatureCoverage]]:
    """One for each feature. A narrow selection leaves out nearly all, and those then share an entry."""
    chosen = [feature for feature in features if feature.status == status]
    alike: dict[str, list[FeatureCoverage]] = defaultdict(list)
    for feature in chosen:
        if not any(gap.cases for gap in feature.gaps):
            alike[feature.main_reason.text].append(feature)
    shared = [group for group in alike.values() if len(group) > _MOST_ALIKE]
    return [[feature] for feature in chosen if not any(feature in group for group in shared)] + shared
