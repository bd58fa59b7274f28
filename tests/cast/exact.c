// SPDX-License-Identifier: GPL-2.0
/* A long double holds any source exactly, so the one rounding here is rintl()'s. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "exact.h"

_Static_assert(LDBL_MANT_DIG >= 64, "the reference needs a long double that holds any integer");

static const struct format {
	int bits, fraction; /* 0 for an integer */
	bool is_signed;
} formats[] = {
	[GMM_F64] = { 64, 52 },	     [GMM_F32] = { 32, 23 },
	[GMM_F16] = { 16, 10 },	     [GMM_BF16] = { 16, 7 },
	[GMM_F8_E4M3] = { 8, 3 },    [GMM_F8_E5M2] = { 8, 2 },
	[GMM_BOOL] = { 8 },	     [GMM_U8] = { 8 },
	[GMM_U16] = { 16 },	     [GMM_U32] = { 32 },
	[GMM_U64] = { 64 },	     [GMM_I8] = { 8, 0, true },
	[GMM_I16] = { 16, 0, true }, [GMM_I32] = { 32, 0, true },
	[GMM_I64] = { 64, 0, true },
};

struct pair nth_pair(unsigned int n)
{
	static const uint32_t dtypes[] = { GMM_F64,	GMM_F32,  GMM_F16, GMM_BF16, GMM_F8_E5M2,
					   GMM_F8_E4M3, GMM_BOOL, GMM_U8,  GMM_I8,   GMM_U16,
					   GMM_I16,	GMM_U32,  GMM_I32, GMM_U64,  GMM_I64 };
	bool saturate = n % 7 == 6;

	return (struct pair){ dtypes[n % 7 - saturate], dtypes[n / 7], saturate };
}

uint32_t width_of(uint32_t dtype)
{
	return formats[dtype].bits / 8;
}

uint64_t element_at(const void *array, size_t i, uint32_t dtype)
{
	uint64_t bits = 0;

	memcpy(&bits, (const char *)array + i * width_of(dtype), width_of(dtype));
	return bits;
}

void set_element(void *array, size_t i, uint32_t dtype, uint64_t bits)
{
	memcpy((char *)array + i * width_of(dtype), &bits, width_of(dtype));
}

static uint64_t ones(int bits)
{
	return bits < 64 ? (1ULL << (bits & 63)) - 1 : UINT64_MAX;
}

static int bias_of(struct format f)
{
	return ones(f.bits - f.fraction - 2);
}

/* The bits of the largest finite value. Those of infinity, or of F8_E4M3's NaN, come next. */
static uint64_t largest(uint32_t dtype)
{
	struct format f = formats[dtype];

	return dtype == GMM_F8_E4M3 ? 0x7e : ones(f.bits - 1) - ones(f.fraction) - 1;
}

static long double magnitude_of(struct format f, uint64_t abs)
{
	int exp = abs >> f.fraction;
	uint64_t digits = (abs & ones(f.fraction)) + (exp ? ones(f.fraction) + 1 : 0);

	return ldexpl(digits, (exp ? exp : 1) - bias_of(f) - f.fraction);
}

/* Goes on counting beyond the largest finite value. */
static uint64_t nearest(struct format f, long double x)
{
	int least = 1 - bias_of(f), exp = x && ilogbl(x) > least ? ilogbl(x) : least;

	return ((uint64_t)(exp - least) << f.fraction) +
	       (uint64_t)rintl(ldexpl(x, f.fraction - exp));
}

static uint64_t rounded(struct pair pair, long double x)
{
	uint64_t abs = isinf(x) ? UINT64_MAX : nearest(formats[pair.to], x);

	return abs <= largest(pair.to) ?
		       abs :
		       largest(pair.to) + !(pair.saturate && pair.to == GMM_F8_E4M3);
}

static uint64_t quiet_nan(struct pair pair, uint64_t abs)
{
	struct format to = formats[pair.to];
	uint64_t payload = pair.from == GMM_F8_E4M3 ? 0 : abs << (64 - formats[pair.from].fraction);

	return (largest(pair.to) + 1) | (payload | 1ULL << 63) >> 1 >> (63 - to.fraction);
}

uint64_t exact_cast(struct pair pair, uint64_t bits)
{
	struct format from = formats[pair.from];
	uint64_t negative = (from.fraction || from.is_signed) && bits >> (from.bits - 1);
	uint64_t sign = negative << (formats[pair.to].bits - 1), abs = bits & ones(from.bits - 1);

	if (pair.to == pair.from)
		return bits;
	if (pair.from == GMM_BOOL)
		return rounded(pair, bits != 0);
	if (!from.fraction)
		return sign | rounded(pair, negative ? -bits & ones(from.bits) : bits);
	if (abs <= largest(pair.from))
		return sign | rounded(pair, magnitude_of(from, abs));
	return sign | (abs & ones(from.fraction) ? quiet_nan(pair, abs) : rounded(pair, INFINITY));
}

uint64_t next_random(uint64_t *state)
{
	uint64_t high = *state = *state * 6364136223846793005 + 1;

	*state = *state * 6364136223846793005 + 1;
	return (high & ~ones(32)) | *state >> 32;
}

static uint64_t up_to(uint64_t most, uint64_t *state)
{
	return most == UINT64_MAX ? next_random(state) : next_random(state) % (most + 1);
}

/* A value of the target, or the tie above it, in the source's bits. */
static uint64_t float_landmark(struct pair pair, uint64_t *state)
{
	const struct pair back = { pair.from, pair.to };
	const struct format to = formats[pair.to];
	uint64_t choice = next_random(state), code = up_to(largest(pair.to), state);

	switch (choice % 8) {
	case 0:
		return choice & 8 ? largest(pair.from) + 1 : 0;
	case 1:
		code = largest(pair.to) - code % 2;
		break;
	case 2:
		code = (code & ones(to.fraction + 1)) >> up_to(to.fraction, state);
		break;
	}
	return rounded(back,
		       (magnitude_of(to, code) + magnitude_of(to, code + !!(choice & 0x30))) / 2);
}

static uint64_t integer_tie(struct pair pair, uint64_t *state)
{
	int top = next_random(state) % formats[pair.from].bits;
	int half = top - formats[pair.to].fraction - 1;
	uint64_t x = 1ULL << top | (next_random(state) & ones(top));

	if (next_random(state) % 8 == 0)
		x = ones(top + 1);
	return half < 0 ? x : (x >> half | 1) << half;
}

static uint64_t hard_input(struct pair pair, uint64_t *state)
{
	const struct format from = formats[pair.from];
	uint64_t choice = next_random(state), x;
	uint64_t nudge = choice & 0x100 ? 1 : 1ULL << (choice >> 32) % from.bits;

	if (choice % 8 == 0)
		return next_random(state);
	x = from.fraction ? float_landmark(pair, state) : integer_tie(pair, state);
	x += choice % 8 < 3 ? 0 : choice & 0x200 ? nudge : -nudge;
	if (choice & 0x400 && from.fraction)
		return x ^ 1ULL << (from.bits - 1);
	return choice & 0x400 && from.is_signed ? -x : x;
}

void hard_inputs(struct pair pair, void *src, size_t count)
{
	uint64_t state = pair.to << 8 | pair.from;

	/* An odd factor visits every value, and keeps neighbours unlike. */
	for (size_t i = 0; i < count; i++)
		set_element(src, i, pair.from,
			    width_of(pair.from) <= 2 ? i * 40503 : hard_input(pair, &state));
}

size_t first_wrong(struct pair pair, const void *dst, const void *src, size_t count)
{
	size_t i = 0;

	while (i < count &&
	       element_at(dst, i, pair.to) == exact_cast(pair, element_at(src, i, pair.from)))
		i++;
	return i;
}
