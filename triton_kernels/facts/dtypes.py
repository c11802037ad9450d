"""The element types. A type's code is its place in the table."""

# By torch's name: the name in C++, and the bytes per element.
TABLE = {
    "bool": ("Bool", 1),
    "uint8": ("UInt8", 1),
    "int8": ("Int8", 1),
    "uint16": ("UInt16", 2),
    "int16": ("Int16", 2),
    "uint32": ("UInt32", 4),
    "int32": ("Int32", 4),
    "uint64": ("UInt64", 8),
    "int64": ("Int64", 8),
    "float8_e4m3fn": ("E4M3", 1),
    "float8_e5m2": ("E5M2", 1),
    "float8_e4m3fnuz": ("E4M3Fnuz", 1),
    "float8_e5m2fnuz": ("E5M2Fnuz", 1),
    "float8_e8m0fnu": ("E8M0", 1),
    "float16": ("Float16", 2),
    "bfloat16": ("BFloat16", 2),
    "float32": ("Float32", 4),
    "float64": ("Float64", 8),
}
WIDTHS = {name: width for name, (_, width) in TABLE.items()}
CODES = {name: code for code, name in enumerate(TABLE)}

# Each of these tuples becomes a DTypeSet in C++: SCALES is dtypes::kScales.
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float16", "bfloat16", "float32")
WIDE_FLOATS = (*FLOATS, "float64")
_SMALL_INTEGERS = ("uint8", "int8", "uint16", "int16")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")

REAL = tuple(TABLE)
ZERO_POINTS = REAL[1:]
SCALES = (*FLOAT8, *_FNUZ, "float8_e8m0fnu", *WIDE_FLOATS)
QUANTIZED = (*_SMALL_INTEGERS, "int32", *FLOAT8, *_FNUZ)
TARGETS = (*_SMALL_INTEGERS, *FLOAT8)  # of quantize
SYMMETRIC_TARGETS = ("int8", *FLOAT8)
IDS = ("int32", "int64")
RESULTS = (*FLOAT8, *WIDE_FLOATS)
CHAIN = (*_SMALL_INTEGERS, "int32", "int64", *RESULTS)

# What the wheel's kernels read, and the scales and zero points that one kernel tells apart.
BYTES = ("int8", "uint8", *FLOAT8)
COMMON_SCALES = ("float32", "float16", "bfloat16", "float64", "float8_e8m0fnu")
COMMON_ZEROS = ("int8", "uint8", "int32", "int64", "float32", "float16", "bfloat16")
