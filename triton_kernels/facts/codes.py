"""Numbers that C++ exchanges with kernels and with `fuse`. Each class becomes a C++ enum."""

from enum import IntEnum

FUSED_TILE_ELEMENTS = 1024  # on a CPU: a few registers of this size fit the first-level cache
LINEAR_WARPS = 8  # of each program of a product for few tokens
LINEAR_STEP = 256  # columns that one takes at a time. For every tile, so that all add in one order
MOST_BATCH_PARTS = 8  # programs that share K in the product for many tokens
INDEXED_GROUPS_PER_WARP = 64  # whose scales a product with `g_idx` has room for
LINEAR_MEMBERS = 3  # the weights that one launch of the product for few tokens may take
FETCHED_BYTES = 2**16  # that a program copies from the host
FP8_FEWEST_TOKENS = 257  # for FP8 activations to pay
REQUANTIZED_AT_ONCE = 2048  # columns
REQUANTIZED_WIDEST = 2**15
ATTEND_QUERIES = 16  # of a tile
ATTEND_MOST_PARTS = 32  # programs that share a tile's keys
ATTEND_LONGEST = 2**30  # so that positions fit 32 bits
ATTEND_WIDEST = 1024  # of a head
MOST_EXPERTS = 512  # that the router's kernel chooses from
MOST_CHOSEN_EXPERTS = 32
TRUNCATION_PROGRAMS = 128  # that share a row of scores
TRUNCATION_ROUNDS = 10
TRUNCATION_WORDS = 18  # that a program leaves for the next round
TRUNCATION_HEAVIEST = 2**38  # the weight of the most likely token
TRUNCATION_LONGEST = 2**24  # so that a row's weights add up within 63 bits


class Slot(IntEnum):
    """The place of a packed weight's tensor, whatever its format calls it."""

    CODES = 0
    SCALES = 1
    ZEROS = 2  # or MLX's biases, or bitsandbytes' nested offset
    TABLE = 3  # what each code stands for, or each column's group
    OUTER_SCALES = 4  # the scales of the scales
    SCALE_TABLE = 5  # what each byte among the scales stands for


class Flag(IntEnum):
    """Bits that vary a packed format."""

    DIVIDE = 1
    HIGH_FIRST = 2
    SWIZZLED = 4
    ZERO_PLUS_ONE = 8


class ScalarSource(IntEnum):
    """Where a fused function's number comes from."""

    INTEGER = 0
    REAL = 1
    CONSTANT_INTEGER = 2
    CONSTANT_REAL = 3


class ScalarUse(IntEnum):
    """A divisor must not wrap to zero, and a bound must not wrap at all."""

    VALUE = 0
    DIVISOR = 1
    BOUND = 2


class KernelInput(IntEnum):
    """What a parameter of a fused function's GPU kernel is given."""

    POINTER = 0
    NUMBER = 1
    SCALAR = 2
    MULTIPLIER = 3
    HEADER = 4


class Opcode(IntEnum):
    """An instruction of a fused function's CPU program."""

    FILL = 0
    LOAD = 1
    STORE = 2
    CONVERT = 3
    FLOOR_DIVIDE = 4
    APPLY = 5
    REDUCE = 6
    SPREAD = 7
