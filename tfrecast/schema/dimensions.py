"""Dependencies between features through named dimensions."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tfrecast.schema.feature import VARIABLE, Encoding, Feature


def is_size_column(feature: Feature) -> bool:
    """Whether the feature's value is the size of any dimension with the same name."""
    return "int" in feature.dtype and not feature.shape and not feature.is_sequence


def sort_by_dependency(
    features: Sequence[Feature], extra_sizes: Collection[str] = ()
) -> tuple[int, ...]:
    """Returns feature indexes, each after the features that determine its named dimensions.

    Omits a feature whose shape cannot be inferred. `extra_sizes` names more known dimensions.
    """
    resolved = {*extra_sizes, *(feature.name for feature in features if is_size_column(feature))}
    order = [index for index, feature in enumerate(features) if not feature.shape]
    pending = [index for index, feature in enumerate(features) if feature.shape]
    while pending:
        blocked = []
        for index in pending:
            feature = features[index]
            resolved_count = sum(name in resolved for name in feature.row.dimension_names)
            unknown_count = feature.row.sizes.count(VARIABLE) - resolved_count
            if unknown_count <= 1 or feature.has_explicit_shape:
                resolved.update(feature.dimension_names)
                order.append(index)
            else:
                blocked.append(index)
        if blocked == pending:
            break
        pending = blocked
    return tuple(order)


def preserve_shapes(before: Sequence[Feature], after: Sequence[Feature]) -> list[Feature]:
    """Returns `after`, redeclared so that features kept from `before` have inferable shapes."""
    old, new = set(map(id, before)), set(map(id, after))
    kept = [feature for feature in after if id(feature) in old]
    dropped = [feature for feature in before if id(feature) not in new]
    known = {name for feature in kept for name in _get_required_sizes(feature)}
    removed = {name for feature in dropped for name in _get_size_names(feature)} - known

    # A new integer column must not become the size of an existing dimension of the same name.
    used_names = {name for f in (*before, *after) for name in (f.name, *f.dimension_names)}
    renamed: dict[str | int, str] = {}
    for feature in after:
        if id(feature) not in old and is_size_column(feature):
            name = f"old_{feature.name}"
            while name in used_names:
                name += "_"
            used_names.add(name)
            renamed[feature.name] = name

    def redeclare_feature(feature: Feature) -> Feature:
        missing = tuple(name for name in feature.dimension_names if name in removed)
        if missing and not _is_shape_inferable(feature, known):
            feature = replace(_make_shape_explicit(feature), dropped_dimensions=missing)
        shape = tuple(renamed.get(size, size) for size in feature.shape)
        return feature if shape == feature.shape else replace(feature, shape=shape)

    return [redeclare_feature(feature) if id(feature) in old else feature for feature in after]


def _make_shape_explicit(feature: Feature) -> Feature:
    if feature.is_ragged:
        return replace(feature, shape_key=f"{feature.key}/shape")
    return replace(feature, encoding=Encoding.TENSOR)


def _get_size_names(feature: Feature) -> tuple[str, ...]:
    return (feature.name,) if is_size_column(feature) else feature.dimension_names


def _get_required_sizes(feature: Feature) -> tuple[str, ...]:
    """Returns the named sizes that `feature` alone determines in every record."""
    is_required = not feature.nullable and not feature.is_sequence
    if is_required and feature.is_ragged:
        # A value with no rows does not determine the inner sizes.
        return tuple(size for size in feature.shape[:1] if isinstance(size, str))
    return _get_size_names(feature) if is_required and _is_shape_inferable(feature, ()) else ()


def _is_shape_inferable(feature: Feature, known: Collection[str]) -> bool:
    # Only the innermost size may be unknown: if one is 0, the count does not determine outer sizes.
    variable = [size for size in feature.row.shape if size == VARIABLE or isinstance(size, str)]
    return feature.has_explicit_shape or all(size in known for size in variable[:-1])
