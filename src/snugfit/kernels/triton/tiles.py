"""Unpacks a tile of any weight in registers: the rows `n`, and BLOCK_K columns from `start`.

Values past the weight's edges are finite. A run is a stretch of adjacent columns that lies in one group.

Converting a code to a float is slow, so the codes are only masked and shifted into float32 bit patterns. These raw
values are tiny. A code's value is its raw value, times `column_factors`, divided by `code_unit`.
"""

import triton
import triton.language as tl


@triton.jit
def in_bounds(index, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    """A mask that the compiler drops where the blocks divide LIMIT."""
    return (index < LIMIT) | (LIMIT // BLOCK * BLOCK == LIMIT)


@triton.jit
def from_e4m3(byte):
    """Converts FP8 to float32. Its bits, moved up, are a float16 that is 256 times too small."""
    bits = byte.to(tl.int32)
    magnitude = bits & 0x7F
    half = ((magnitude << 7) | ((bits & 0x80) << 8)).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.where(magnitude == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def _load_flat(base, offsets, mask):
    """Loads in one dimension, so that threads lie along a row as for the codes and shared memory is not needed.

    It takes offsets, since Triton 3.7 cannot reshape pointers for AMD.
    """
    return tl.reshape(tl.load(base + tl.ravel(offsets), tl.ravel(mask), 0), offsets.shape)


@triton.jit
def _load_words(codes, n, index, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, WORD_BITS: tl.constexpr):
    """Reads each row as words of WORD_BITS bits, and loads those at `index`."""
    ROW_WORDS: tl.constexpr = LAYOUT.row_words * 32 // WORD_BITS
    if WORD_BITS == 8:
        base = codes.to(tl.pointer_type(tl.uint8))
    elif WORD_BITS == 16:
        base = codes.to(tl.pointer_type(tl.uint16))
    else:
        base = codes.to(tl.pointer_type(tl.uint32))
    word_mask = in_bounds(index, ROW_WORDS, BLOCK_K * LAYOUT.bits // WORD_BITS)
    rows = n.to(tl.int64)[:, None] * ROW_WORDS
    mask = in_bounds(n, LAYOUT.rows, n.shape[0])[:, None] & word_mask[None, :]
    if WORD_BITS % LAYOUT.bits or LAYOUT.kind == "table":
        words = _load_flat(base, rows + index[None, :], mask)
    else:
        words = tl.load(base + rows + index[None, :], mask, 0)
    return words.to(tl.uint32)


@triton.jit
def _raw_code(
    codes, table, n, index, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, WORD_BITS: tl.constexpr, BIT: tl.constexpr
):
    """The raw value of the code that begins at BIT of each word."""
    word = _load_words(codes, n, index, LAYOUT, BLOCK_K, WORD_BITS)
    if LAYOUT.kind == "integers":
        # The code becomes a subnormal. It stays where it lies, unless it must move down to fit the low 24 bits.
        SHIFT: tl.constexpr = 16 if BIT + LAYOUT.bits > 24 else 0
        MASK: tl.constexpr = ((1 << LAYOUT.bits) - 1) << (BIT - SHIFT)
        word >>= SHIFT
        if BIT + LAYOUT.bits > WORD_BITS:
            word |= _load_words(codes, n, index + 1, LAYOUT, BLOCK_K, WORD_BITS) << (WORD_BITS - SHIFT)
        value = (word & MASK).to(tl.float32, bitcast=True)
    elif LAYOUT.kind == "table":
        value = _load_flat(table, (word >> BIT) & 15, tl.full(word.shape, True, tl.int1))
    else:
        # The sign goes to the top bit, and the rest to where float32's exponent meets its mantissa.
        word = (word << (32 - BIT - LAYOUT.bits)).to(tl.int32, bitcast=True)
        if LAYOUT.kind == "e4m3":  # noqa: SIM108
            word = (word >> 4) & -0x78100000  # 0x87F00000 as an int32
        else:
            word = (word >> 6) & -0x7E400000  # 0x81C00000
        value = word.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _raw_codes(
    codes,
    table,
    n,
    index,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WORD_BITS: tl.constexpr,
    BIT: tl.constexpr,
    STRIDE: tl.constexpr,
):
    """The codes that begin at BIT and every STRIDE bits after it. Interleaving keeps a word's codes in one thread."""
    if STRIDE & (WORD_BITS - 1):
        even = _raw_codes(codes, table, n, index, LAYOUT, BLOCK_K, WORD_BITS, BIT, 2 * STRIDE)
        odd = _raw_codes(codes, table, n, index, LAYOUT, BLOCK_K, WORD_BITS, BIT + STRIDE, 2 * STRIDE)
        values = tl.interleave(even, odd)
    else:
        values = _raw_code(codes, table, n, index + BIT // WORD_BITS, LAYOUT, BLOCK_K, WORD_BITS, BIT & (WORD_BITS - 1))
    return values


@triton.jit
def raw_values(codes, table, n, start, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, WORD_BITS: tl.constexpr):
    """The tile's raw values, as [rows, BLOCK_K]."""
    # A pack is the fewest codes that fill whole words.
    PACK_CODES: tl.constexpr = WORD_BITS // (LAYOUT.bits & -LAYOUT.bits)
    PACK_WORDS: tl.constexpr = PACK_CODES * LAYOUT.bits // WORD_BITS
    index = (start // PACK_CODES + tl.arange(0, BLOCK_K // PACK_CODES)) * PACK_WORDS
    return _raw_codes(codes, table, n, index, LAYOUT, BLOCK_K, WORD_BITS, 0, LAYOUT.bits)


@triton.jit
def column_factors(LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, WORD_BITS: tl.constexpr):
    """A power of two for each column: 2^80, lowered by the bit at which `_raw_code` leaves an integer.

    It lifts a raw value out of the subnormals, and an activation times it is still finite.
    """
    EXPONENT: tl.constexpr = 0 if LAYOUT.kind == "table" else 80
    if LAYOUT.kind == "integers":
        bit = tl.arange(0, BLOCK_K) * LAYOUT.bits % WORD_BITS
        bit = tl.where(bit + LAYOUT.bits > 24, bit - 16, bit)
    else:
        bit = tl.zeros((BLOCK_K,), tl.int32)
    return ((127 + EXPONENT - bit) << 23).to(tl.float32, bitcast=True)


@triton.constexpr_function
def code_unit(layout):
    """What a value of 1 comes to, as a raw value times its column's factor."""
    exponents = {"integers": 80 - 149, "e4m3": 80 - 120, "e2m1": 80 - 126, "table": 0}
    return 2.0 ** exponents[layout.kind]


@triton.constexpr_function
def run_length(layout, max_length):
    """The longest run that is a power of two and never crosses the end of a group."""
    if layout.group_size >= layout.columns:
        return max_length
    largest_power_dividing = layout.group_size & -layout.group_size
    return min(max_length, max(1, largest_power_dividing))


@triton.jit
def load_qparams(
    qparams, group_of, n, start, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, RUN: tl.constexpr, FLAT: tl.constexpr
):
    """Loads a scale or a zero point for each run of RUN columns."""
    run = start // RUN + tl.arange(0, BLOCK_K // RUN)
    run_mask = in_bounds(run * RUN, LAYOUT.columns, BLOCK_K)
    if LAYOUT.group_size == 0:
        group = tl.load(group_of + run, run_mask, 0)
    elif LAYOUT.group_size >= LAYOUT.columns:
        group = run * 0
    else:
        group = run // (LAYOUT.group_size // RUN)
    mask = in_bounds(n, LAYOUT.rows, n.shape[0])[:, None] & run_mask[None, :]
    offsets = n[:, None] * LAYOUT.row_stride + group[None, :] * LAYOUT.group_stride
    return _load_flat(qparams, offsets, mask) if FLAT else tl.load(qparams + offsets, mask, 0)


@triton.jit
def _load_supers(supers, n, start, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, RUN: tl.constexpr, FLAT: tl.constexpr):
    """Loads the super scale or the super min of each run."""
    column = start + tl.arange(0, BLOCK_K // RUN) * RUN
    mask = in_bounds(n, LAYOUT.rows, n.shape[0])[:, None] & in_bounds(column, LAYOUT.columns, BLOCK_K)[None, :]
    offsets = n[:, None] * (LAYOUT.columns // LAYOUT.superblock_size) + (column // LAYOUT.superblock_size)[None, :]
    return (_load_flat(supers, offsets, mask) if FLAT else tl.load(supers + offsets, mask, 0)).to(tl.float32)


@triton.jit
def load_scales(
    qparams,
    supers,
    group_of,
    n,
    start,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    FLAT: tl.constexpr,
):
    """The scale or the min of each run, in float32."""
    scales = _decode_scales(load_qparams(qparams, group_of, n, start, LAYOUT, BLOCK_K, RUN, FLAT), LAYOUT)
    if supers is not None:
        scales *= _load_supers(supers, n, start, LAYOUT, BLOCK_K, RUN, FLAT)
    return scales


@triton.jit
def _decode_scales(stored, LAYOUT: tl.constexpr):
    if LAYOUT.scale_kind == "e4m3":
        scales = from_e4m3(stored)
    elif LAYOUT.scale_kind == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def _per_column(per_run, RUN: tl.constexpr):
    repeated = tl.broadcast_to(per_run[:, :, None], (per_run.shape[0], per_run.shape[1], RUN))
    return tl.reshape(repeated, (per_run.shape[0], per_run.shape[1] * RUN))


@triton.jit
def dequantize_tile(
    codes,
    scales,
    zeros,
    lookup,
    super_scales,
    super_mins,
    n,
    start,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    dtype: tl.constexpr,
):
    """The tile's weights in `dtype`. Tensor cores take two columns from each thread, so those are loaded together."""
    RUN: tl.constexpr = run_length(LAYOUT, BLOCK_K)
    WORD_BITS: tl.constexpr = 2 * LAYOUT.bits if LAYOUT.bits % 4 == 0 else 32
    scale = load_scales(scales, super_scales, lookup, n, start, LAYOUT, BLOCK_K, RUN, FLAT=False)
    if zeros is None or LAYOUT.has_mins:
        ZERO: tl.constexpr = 1 << (LAYOUT.bits - 1) if LAYOUT.kind == "integers" else 0
        zero = tl.full(scale.shape, ZERO, tl.float32)
    else:
        zero = load_qparams(zeros, lookup, n, start, LAYOUT, BLOCK_K, RUN, FLAT=False).to(tl.float32)
    if LAYOUT.has_mins:
        # The codes are still centred, so that no two large terms cancel in 16 bits. The addend gives that back.
        addend = zero * scale - load_scales(zeros, super_mins, lookup, n, start, LAYOUT, BLOCK_K, RUN, FLAT=False)

    if LAYOUT.kind == "integers" and LAYOUT.bits == 4:
        # The codes become subnormals of 16 bits, so that one instruction serves two.
        MAX_POWER: tl.constexpr = 2.0**127 if dtype == tl.bfloat16 else 2.0**15
        UNIT: tl.constexpr = 2.0**-6 if dtype == tl.bfloat16 else 2.0**-9  # the smallest subnormal times MAX_POWER
        pairs = _load_words(codes, n, start // 2 + tl.arange(0, BLOCK_K // 2), LAYOUT, BLOCK_K, WORD_BITS)
        # The byte 0xAB becomes 0xAB0AB and then 0x000A000B: one code in each half of the word.
        # The mask drops the added bit again. It only keeps the compiler from taking the halves apart.
        pairs = (pairs * 0x1001 + 0x100) & 0x000F000F
        values = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
        values = tl.fma(values, tl.full(values.shape, MAX_POWER, dtype), _per_column((zero * -UNIT).to(dtype), RUN))
        values *= _per_column((scale / UNIT).to(dtype), RUN)
        if LAYOUT.has_mins:
            values += _per_column(addend.to(dtype), RUN)
    else:
        values = raw_values(codes, lookup, n, start, LAYOUT, BLOCK_K, WORD_BITS)
        values *= column_factors(LAYOUT, BLOCK_K, WORD_BITS)[None, :]
        values -= _per_column(zero * code_unit(LAYOUT), RUN)
        values *= _per_column(scale / code_unit(LAYOUT), RUN)
        if LAYOUT.has_mins:
            values += _per_column(addend, RUN)
        values = values.to(dtype)
    return values
