"""SQL expressions that exceed the record limit on `build_row(LARGE)`, and not on a small row."""

SCHEMA_TEXT = "features: {n: int64, s: string, tokens: {dtype: int64, shape: [-1]}}"
LARGE = 100_000


def build_row(size):
    return {"n": size, "s": "a" * size, "tokens": list(range(size))}


def nest_expression(template, depth, innermost="s"):
    sql = innermost
    for _ in range(depth):
        sql = template.replace("@", sql)
    return sql


# Each result stays small on `build_row(1)`.
GROWING = {
    "repeat": "repeat(s, n)",
    "repeat method": "s.repeat(n)",
    "qualified repeat": "system.main.repeat(s, n)",
    "repeat list": "repeat(tokens, n)",
    "nested repeat": nest_expression("repeat(@, least(n, 100))", 40),
    "replace": "replace(s, 'a', s)",
    "nested replace": nest_expression("replace(@, 'aa', 'aaaaaaaaaaaaaaaa')", 12),
    "regexp_replace": "regexp_replace(s, 'a', s, 'g')",
    "backreferences": r"regexp_replace(s, '.+', repeat('\0', n))",
    "printf width": "printf('%% %d %*d', 1, n * 20000 // (1 + 999 * (n = 1)::INT), 2)",
    "printf format": "printf('%' || (n * n // 5) || 'd', 1)",
    "format width": "format('{{ {} {:{}}', 1, 2, 1 + n * n // 5)",
    "format references": "format(repeat('{0}', n), s)",
    "array_to_string": "array_to_string(tokens, repeat('-', 20000))",
    "string_agg": "list_aggr(tokens, 'string_agg', repeat('-', 20000))",
    "concat_ws": "concat_ws(s, tokens::VARCHAR[])",
    "list_select": "list_select([s], [1 for t in tokens])",
    "list_resize": "list_resize([s], n, s)",
    "range": "range(n * n)",
    "lpad": "lpad(s, (n * n // 5)::INT, 'x')",
    "json_pretty": "json_pretty(repeat('[', n // 5) || '1' || repeat(']', n // 5))",
    "json paths": "json_extract(to_json(s), repeat(['$'], 20000))",
    "captured string": "[s for t in tokens]",
    "captured list": "[tokens[t:] for t in tokens]",
    "captured slice": "[len(tokens[t : t + 1]) for t in tokens]",
    "captured substring": "invoke(lambda x: [len(substr(x, t)) for t in tokens], repeat(s, 50))",
    "copied capture": "[upper(repeat(s, 1))[1] for t in tokens]",
    "constant element": "[repeat('x', 20000) for t in tokens]",
    "nested lambdas": "[[a + b for b in tokens] for a in tokens]",
    "doubling reduce": "list_reduce(tokens::VARCHAR[], lambda total, t: total || total)",
    "doubling list reduce": "list_reduce([[t] for t in tokens], lambda total, t: total + total)",
    "nested bin": nest_expression("bin(@)", 6),
    "nested hex": nest_expression("hex(@)", 16),
    "nested concatenation": nest_expression("[concat(x, x, x, x) for x in @]", 8, "[s]"),
    "nested casts": nest_expression("encode(@)::BIT::VARCHAR", 6),
}
