"""A tile of any weight, unpacked in registers: rows `n`, and BK columns from `start`. Past the end all is finite."""

import triton
import triton.language as tl


@triton.jit
def within(index, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    """The compiler drops the mask where blocks come out even."""
    return (index < LIMIT) | (LIMIT // BLOCK * BLOCK == LIMIT)


@triton.jit
def from_e4m3(byte):
    """Its bits, moved up, are a float16 that is 256 times too small."""
    bits = byte.to(tl.int32)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def _gathered(pointers, is_there):
    """Flat, so that threads lie along a row as they do for the codes, and nothing passes through shared memory."""
    return tl.reshape(tl.load(tl.ravel(pointers), tl.ravel(is_there), 0), pointers.shape)


@triton.jit
def _words(words, n, at, FORM: tl.constexpr, BK: tl.constexpr, WORD: tl.constexpr):
    """Words `at` of each row, which are of WORD bits."""
    rows = words + n.to(tl.int64) * FORM.words
    rows = rows.to(tl.pointer_type(tl.uint8 if WORD == 8 else tl.uint16 if WORD == 16 else tl.uint32))
    is_column = within(at, FORM.words * 32 // WORD, BK * FORM.bits // WORD)
    pointers, is_there = rows[:, None] + at[None, :], within(n, FORM.rows, n.shape[0])[:, None] & is_column[None, :]
    if WORD % FORM.bits or FORM.kind == "table":
        found = _gathered(pointers, is_there)
    else:
        found = tl.load(pointers, is_there, 0)
    return found.to(tl.uint32)


@triton.jit
def _field(words, table, n, at, FORM: tl.constexpr, BK: tl.constexpr, WORD: tl.constexpr, BIT: tl.constexpr):
    """Masks and shifts make a float32 of a code, where a conversion would be slow. It is too small by `unit`."""
    word = _words(words, n, at, FORM, BK, WORD)
    if FORM.kind == "integers":  # a subnormal, and left at its `place`
        SHIFT: tl.constexpr = 16 * (BIT + FORM.bits > 24)
        word >>= SHIFT
        if BIT + FORM.bits > WORD:
            word |= _words(words, n, at + 1, FORM, BK, WORD) << (WORD - SHIFT)
        value = (word & ((1 << FORM.bits) - 1) << (BIT - SHIFT)).to(tl.float32, bitcast=True)
    elif FORM.kind == "table":
        value = _gathered(table + (word >> BIT & 15), tl.full(word.shape, True, tl.int1))
    else:  # the sign goes to the top, and the rest across the exponent's end
        word = (word << (32 - BIT - FORM.bits)).to(tl.int32, bitcast=True)
        word = word >> 4 & -0x78100000 if FORM.kind == "e4m3" else word >> 6 & -0x7E400000
        value = word.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _fields(
    words, table, n, at, FORM: tl.constexpr, BK: tl.constexpr, WORD: tl.constexpr, BIT: tl.constexpr, STEP: tl.constexpr
):
    """Those that begin at BIT, and every STEP bits after it. Interleaving keeps a word's codes in one thread."""
    if STEP & (WORD - 1):
        even = _fields(words, table, n, at, FORM, BK, WORD, BIT, 2 * STEP)
        values = tl.interleave(even, _fields(words, table, n, at, FORM, BK, WORD, BIT + STEP, 2 * STEP))
    else:
        values = _field(words, table, n, at + BIT // WORD, FORM, BK, WORD, BIT & (WORD - 1))
    return values


@triton.jit
def raw_values(words, table, n, start, FORM: tl.constexpr, BK: tl.constexpr, WORD: tl.constexpr):
    """Times `lift` and over `unit`, they are the codes' values."""
    COUNT: tl.constexpr = WORD // (FORM.bits & -FORM.bits)  # codes that fill whole words
    at = (start // COUNT + tl.arange(0, BK // COUNT)) * (COUNT * FORM.bits // WORD)
    return _fields(words, table, n, at, FORM, BK, WORD, 0, FORM.bits)


@triton.jit
def lift(FORM: tl.constexpr, BK: tl.constexpr, WORD: tl.constexpr):
    """A power of two for each column. Times an activation it is still finite."""
    bit = tl.arange(0, BK) * FORM.bits % WORD * (FORM.kind == "integers")
    place = tl.where(bit + FORM.bits > 24, bit - 16, bit)
    return ((127 + 80 * (FORM.kind != "table") - place) << 23).to(tl.float32, bitcast=True)


@triton.constexpr_function
def unit(form):
    return 2.0 ** {"integers": 80 - 149, "e4m3": 80 - 120, "e2m1": 80 - 126, "table": 0}[form.kind]


@triton.jit
def by_run(numbers, group_of, n, start, FORM: tl.constexpr, BK: tl.constexpr, RUN: tl.constexpr, FLAT: tl.constexpr):
    """A scale or zero point for each run of columns, which must lie in one group."""
    run = start // RUN + tl.arange(0, BK // RUN)
    is_run = within(run * RUN, FORM.columns, BK)
    if FORM.group == 0:
        group = tl.load(group_of + run, is_run, 0)
    elif FORM.group >= FORM.columns:
        group = run * 0
    else:
        group = run // (FORM.group // RUN)
    is_there = within(n, FORM.rows, n.shape[0])[:, None] & is_run[None, :]
    pointers = numbers + n[:, None] * FORM.row_step + group[None, :] * FORM.group_step
    return _gathered(pointers, is_there) if FLAT else tl.load(pointers, is_there, 0)


@triton.jit
def steps_of(stored, FORM: tl.constexpr):
    if FORM.scale_kind == "e4m3":
        steps = from_e4m3(stored)
    elif FORM.scale_kind == "e8m0":
        steps = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        steps = stored.to(tl.float32)
    return steps


@triton.constexpr_function
def run_of(form, most):
    """The most columns, up to a power of two, that never cross a group's end."""
    return most if form.group >= form.columns else min(most, max(1, form.group & -form.group))


@triton.jit
def _spread(numbers, RUN: tl.constexpr):
    wide = tl.broadcast_to(numbers[:, :, None], (numbers.shape[0], numbers.shape[1], RUN))
    return tl.reshape(wide, (numbers.shape[0], numbers.shape[1] * RUN))


@triton.jit
def tile(words, scales, zeros, lookup, n, start, FORM: tl.constexpr, BK: tl.constexpr, dtype: tl.constexpr):
    """The weights' values. Tensor cores take two columns from each thread, so those are loaded together."""
    RUN: tl.constexpr = run_of(FORM, BK)
    WORD: tl.constexpr = 2 * FORM.bits if FORM.bits % 4 == 0 else 32
    steps = steps_of(by_run(scales, lookup, n, start, FORM, BK, RUN, False), FORM)
    if zeros is None:
        zero = tl.full(steps.shape, (FORM.kind == "integers") * (1 << (FORM.bits - 1)), tl.float32)
    else:
        zero = by_run(zeros, lookup, n, start, FORM, BK, RUN, False).to(tl.float32)
    if FORM.kind == "integers" and FORM.bits == 4:  # as subnormals of 16 bits, so that an instruction serves two
        LARGEST: tl.constexpr = 2.0**127 if dtype == tl.bfloat16 else 2.0**15
        UNIT: tl.constexpr = 2.0**-6 if dtype == tl.bfloat16 else 2.0**-9
        pairs = _words(words, n, start // 2 + tl.arange(0, BK // 2), FORM, BK, WORD)
        pairs = (pairs * 0x1001 + 0x100) & 0x000F000F  # the idle bit keeps the compiler from taking the halves apart
        values = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
        values = tl.fma(values, tl.full(values.shape, LARGEST, dtype), _spread((zero * -UNIT).to(dtype), RUN))
        values *= _spread((steps / UNIT).to(dtype), RUN)
    else:
        values = raw_values(words, lookup, n, start, FORM, BK, WORD) * lift(FORM, BK, WORD)[None, :]
        values = ((values - _spread(zero * unit(FORM), RUN)) * _spread(steps / unit(FORM), RUN)).to(dtype)
    return values
