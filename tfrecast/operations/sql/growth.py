"""Upper bounds on the result size of each DuckDB function, relative to its arguments.

Any other function with a variable-size result is assumed to copy or concatenate its arguments.
"""

from typing import NamedTuple


class SizeFormula(NamedTuple):
    """For a function whose result is not bounded by a multiple of its arguments' sizes."""

    # The bytes allocated. `_0`, `_1`, ... are the arguments, NULL if omitted. `{count}` is their
    # number. `{sizes}`, `{numbers}` and `{counts}` list `_bytes`, `_number` and `_count` of each
    # argument but the first.
    sql: str
    # If this argument is a string literal that matches, its length bounds the growth factor.
    literal_index: int | None = None
    literal_pattern: str = "(?s).{0,16}"


def _build_format_formula(field_regex: str, references: str, first_index: int) -> str:
    """`references` lists the arguments that a `field` consumes: NULL for its value, and for each
    dynamic width the explicit index, or '' for the next argument.
    """
    fields = f"list_filter(regexp_extract_all(_0::VARCHAR, '{field_regex}', 1), lambda f: f > '')"
    return f"""invoke(lambda fields, numbers, max_bytes:
        len(fields) * max_bytes
        + coalesce(list_sum(regexp_extract_all(fields::VARCHAR, '[0-9]+')::DOUBLE[]), 0)
        + coalesce(list_sum(list_transform(
            flatten([{references} for field in fields]),
            lambda ref, i: abs(numbers[if(ref = '', i, TRY_CAST(ref AS INT1) + {first_index})])
        )), 0), {fields}, {{numbers}}::DOUBLE[], coalesce(list_max({{sizes}}::DOUBLE[]), 0))"""


_REGEXP_REPLACE = "_bytes(regexp_replace(_0, _1, '{}', coalesce(_3, '')))"
_BRACKETS = r"""translate(
    regexp_replace(_0::VARCHAR, '"(?:[^"\\]|\\.)*"|[^\[\]{},"]+', '', 'g'), '{}', '[]')"""
_FORMULAS = {
    "repeat": SizeFormula("_bytes(_0) * _number(_1)"),
    "bitstring": SizeFormula("_number(_1) / 8"),
    "bar": SizeFormula("3 * least(_number(_3), 1000)"),
    "equi_width_bins": SizeFormula("8 * _number(_2)"),
    "range generate_series": SizeFormula(
        """8 * if({count} = 1, _number(_0), _number(_1) - _number(_0))
        / if({count} = 3, nullif(_number(_2), 0), 1)"""
    ),
    "lpad rpad": SizeFormula("_number(_1) * _bytes(_2) / greatest(len(_2::VARCHAR), 1)"),
    "list_resize array_resize": SizeFormula("(16 + _bytes(_2)) * _number(_1)"),
    "list_select array_select": SizeFormula(
        "list_sum(list_select([8 + _bytes(element) for element in _0], _1))"
    ),
    "replace": SizeFormula(
        """_bytes(_0) + (_bytes(_2) - _bytes(_1))
        * (_bytes(_0) - _bytes(replace(_0, _1, ''))) / greatest(_bytes(_1), 1)""",
        2,
    ),
    # Each match adds the replacement, and each backreference copies at most the whole match.
    "regexp_replace": SizeFormula(
        rf"""invoke(lambda unmatched: unmatched
        + ({_REGEXP_REPLACE.format("x")} - unmatched) * _bytes(_2)
        + (_bytes(_0) - unmatched) * (_bytes(_2) - _bytes(replace(_2::VARCHAR, '\', ''))),
        {_REGEXP_REPLACE.format("")})""",
        2,
    ),
    "array_to_string array_to_string_comma_default": SizeFormula(
        "_bytes(_0) + _count(_0) * _bytes(_1)", 1
    ),
    # The third argument is the separator of `string_agg`.
    "list_aggr list_aggregate array_aggr array_aggregate aggregate": SizeFormula(
        "_count(_0) * _bytes(_2)", 2
    ),
    "concat_ws": SizeFormula("list_sum({sizes}) + _bytes(_0) * list_sum({counts})", 0),
    "json_extract json_extract_path json_extract_string json_extract_path_text json_value ->>": (
        SizeFormula("_bytes(_0) * (_count(_1) - 1)", 1, "(?s).{0,32}")
    ),
    # Lines times indentation. Each pass of `replace` removes one level of nesting.
    "json_pretty": SizeFormula(
        f"""invoke(lambda tokens: _bytes(_0) + 4 * _bytes(tokens) * (8 + _bytes(list_reduce(
            range(8)::VARCHAR[], lambda rest, _: replace(rest, '[]', ''), replace(tokens, ',', '')
        )) / 2), {_BRACKETS})"""
    ),
    "printf": SizeFormula(
        _build_format_formula(
            "%%|(%[^a-zA-Z%]*)", r"regexp_extract_all(field, '\*([0-9]*)', 1) || [NULL]", 0
        ),
        0,
        r"(?!.*[0-9]{3})[^*\n]{0,32}",
    ),
    "format": SizeFormula(
        _build_format_formula(
            r"\{\{|(\{(?:[^{}]|\{[^{}]*\})*\})",
            r"[NULL] || regexp_extract_all(field[2:], '\{([0-9]*)', 1)",
            1,
        ),
        0,
        r"(?!.*([0-9]{3}|\{[^}]*\{)).{0,32}",
    ),
}
SIZE_FORMULAS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}

# These never grow a value, but in a lambda they copy from it for every element.
_SLICE_FORMULAS = {
    # DuckDB copies the whole value, however short the slice.
    "ARRAY_SLICE list_slice array_slice": "if(typeof(_0) LIKE '%]', 8, 1) * _length(_0)",
    "substr substring": "least(_bytes(_0), abs(_number(_2)))",
    "left right": "least(_bytes(_0), if(_number(_1) < 0, NULL, _number(_1)))",
}
SLICE_FORMULAS = {name: sql for names, sql in _SLICE_FORMULAS.items() for name in names.split()}

_FACTORS = {
    2: "hex to_hex base64 to_base64 regexp_escape regexp_replace list_zip array_zip",
    4: """url_encode translate strftime parse_path regexp_extract_all split str_split string_split
        string_to_array str_split_regex string_split_regex regexp_split_to_array
        to_json json_quote json_array json_object array_to_json row_to_json json_serialize_sql
        from_json from_json_strict json_transform json_transform_strict create_sort_key
        icu_sort_key cast_to_type""",
    8: "bin to_binary",
}
# Result bytes for each byte of the arguments.
GROWTH_FACTORS = {name: factor for factor, names in _FACTORS.items() for name in names.split()}
CAST_FACTOR = 4

# These return a part of an argument, a reference to one, or a short value.
_NON_COPYING = """if nullif greatest least - & | ~ << >> xor subtract date_part datepart typeof row
    struct_pack struct_extract struct_extract_at list_extract list_element array_extract element_at
    map_extract map_extract_value regexp_extract md5 sha1 sha256"""
NON_COPYING_FUNCTIONS = frozenset(_NON_COPYING.split())
REDUCE_FUNCTIONS = ("list_reduce", "array_reduce", "reduce")
