"""Encodes protobuf's wire format directly, including unusual but valid encodings."""

import struct

VARINT, FIXED64, LEN, FIXED32 = 0, 1, 2, 5
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3

# Each key's usual kind. The long keys differ in one word each, to test hash table lookups.
KEYS = {
    "ints": INT64_LIST,
    "int": INT64_LIST,
    "floats": FLOAT_LIST,
    "float": FLOAT_LIST,
    "": BYTES_LIST,
    "größe": BYTES_LIST,
    "first/long/key/of/bytes": BYTES_LIST,
    "other/long/key/of/bytes": BYTES_LIST,
    "first/long/key/of/texts": BYTES_LIST,
}
SINGLE_KEYS = ("int", "float", "größe")
TEXT_KEYS = ("größe", "first/long/key/of/texts")
_FLOATS = (0.0, -0.0, 0.1, 1e-45, 3e38, float("inf"), float("-inf"), float("nan"))
_SPECIAL_BYTES = b"\x00\x01\x02\x08\x0a\x0d\x12\x1a\x22\x7f\x80\x81\xff"


def encode_varint(value, padding=0):
    """`padding` adds bytes that do not change the value."""
    value &= (1 << 64) - 1
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    groups += [0] * padding
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def encode_field(number, value, wire_type=LEN, padding=0):
    """`value` is bytes, already encoded for its wire type."""
    length = encode_varint(len(value), padding) if wire_type == LEN else b""
    return encode_varint(number << 3 | wire_type, padding) + length + value


def encode_entry(key, value):
    return encode_field(1, encode_field(1, key) + encode_field(2, value))


def encode_tensor(dtype, dims, *fields):
    shape = b"".join(encode_field(2, encode_field(1, encode_varint(size), VARINT)) for size in dims)
    return encode_field(1, encode_varint(dtype), VARINT) + encode_field(2, shape) + b"".join(fields)


def generate_integer(rng):
    magnitude = rng.getrandbits(rng.randrange(64))
    return rng.choice([magnitude, magnitude, ~magnitude, 0, -(1 << 63), (1 << 63) - 1])


def generate_text(rng):
    return "".join(rng.choices("abcdefgh é€😀\0", k=rng.choice([0, 1, 3, 8, 17, 70])))


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 1, 2, 8, len(data)])
        copy_start = rng.randint(0, len(data))
        data[start:end] = rng.choice(
            [
                b"",
                bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end]),
                bytes([rng.choice(_SPECIAL_BYTES)]),
                encode_varint(generate_integer(rng), rng.choice([0, 0, 1, 9])),
                data[copy_start : copy_start + rng.randrange(20)],
            ]
        )
    return bytes(data)


class RecordGenerator:
    """Generates records. Mutates `mutation_rate` of the fields; enclosing lengths stay valid."""

    def __init__(self, rng, mutation_rate=0.0):
        self.rng, self.mutation_rate = rng, mutation_rate

    def draw_rare_event(self):
        return self.rng.random() < 0.03

    def encode_field(self, number, value, wire_type=LEN):
        encoded = encode_field(number, value, wire_type, padding=int(self.draw_rare_event()))
        return (
            mutate_bytes(self.rng, encoded) if self.rng.random() < self.mutation_rate else encoded
        )

    def split_items(self, items):
        """Returns `items` split into consecutive, possibly empty lists."""
        boundaries = sorted(
            self.rng.randint(0, len(items)) for _ in range(self.rng.choice([0, 0, 1, 2]))
        )
        return [
            items[start:end]
            for start, end in zip([0, *boundaries], [*boundaries, None], strict=True)
        ]

    def encode_split_message(self, number, fields):
        """Returns one message as several fields, which a parser must merge."""
        return [self.encode_field(number, b"".join(part)) for part in self.split_items(fields)]

    def encode_repeated_field(self, number, values, wire_type):
        """Returns fields for the encoded `values`; numbers are randomly packed or unpacked."""
        fields = []
        for part in self.split_items(values):
            if wire_type != LEN and self.rng.random() < 0.7:
                fields.append(self.encode_field(number, b"".join(part)))
            else:
                fields += [self.encode_field(number, value, wire_type) for value in part]
        return fields

    def _generate_value(self, kind, key):
        rng = self.rng
        if kind == INT64_LIST:
            value = generate_integer(rng)
            return encode_varint(value, int(value >= 0 and self.draw_rare_event()))
        if kind == FLOAT_LIST:
            return struct.pack("<f", rng.choice([*_FLOATS, rng.gauss(0, 1e3)]))
        if key not in TEXT_KEYS:
            return rng.randbytes(rng.choice([0, 1, 15, 16, 17, 200]))
        text = generate_text(rng).encode()
        return text[: rng.randint(0, len(text))] if self.draw_rare_event() else text

    def _generate_list(self, kind, key):
        is_single = key in SINGLE_KEYS and not self.draw_rare_event()
        count = self.rng.choice([0, 1, 1, 1] if is_single else [0, 1, 2, 3, 12])
        values = [self._generate_value(kind, key) for _ in range(count)]
        wire_type = {BYTES_LIST: LEN, FLOAT_LIST: FIXED32, INT64_LIST: VARINT}[kind]
        return self.encode_split_message(kind, self.encode_repeated_field(1, values, wire_type))

    def _generate_feature(self, key):
        kinds = [self.rng.randint(1, 3) for _ in range(self.draw_rare_event())]
        if self.rng.random() < 0.9:
            kinds.append(KEYS[key])
        return [item for kind in kinds for item in self._generate_list(kind, key)]

    def _generate_entry(self, key, is_list):
        if is_list:
            steps = range(self.rng.randrange(4))
            value = [self.encode_field(1, b"".join(self._generate_feature(key))) for _ in steps]
        else:
            value = self._generate_feature(key)
        fields = [] if self.draw_rare_event() else self.encode_split_message(2, value)
        if key or self.rng.random() < 0.5:
            fields.insert(self.rng.randint(0, len(fields)), self.encode_field(1, key.encode()))
        return self.encode_field(1, b"".join(fields))

    def generate_record(self):
        sections = []
        for number, key_count_limit in ((1, 8), (2, 3)):
            keys = self.rng.choices(list(KEYS), k=self.rng.randrange(key_count_limit))
            sections += self.encode_split_message(
                number, [self._generate_entry(key, number == 2) for key in keys]
            )
        self.rng.shuffle(sections)
        return b"".join(sections)
