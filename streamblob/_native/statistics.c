// Sums over values in host memory, for statistics and for comparing two tensors.
//
// A block goes through float32 in lanes that the compiler turns into vectors. Where that would be
// wrong, as for a NaN, an overflow or float64, the block is done again one double at a time.
#include <math.h>

#include "internal.h"

#define BLOCK 2048
#define LANES 32
#ifndef FOR_VECTORS
#define FOR_VECTORS
#endif

// Of the finite values. `squares` is the sum of squared distances from the mean.
typedef struct { double count, least, greatest, mean, squares; i64 nans, infinities; } Summary;
typedef struct { double largest; i64 changed; } Difference;

static const void *widened(void *room, const u8 *values, i64 count, int from, int to) {
    if (from == to) return values;
    Box box = {values, room, 1, 0, 0, count, float_width(from), float_width(to), float_width(from), CAST(from, to)};
    move_on_host(&box, &(Losses){0, 0});
    return room;
}

static void merge(Summary *all, double count, double least, double greatest, double mean, double squares) {
    double share = count / (all->count + count), shift = mean - all->mean;
    all->squares += squares + (all->count ? shift * shift * all->count * share : 0);
    all->mean = all->mean * (1 - share) + mean * share;
    all->least = MIN(all->least, least);
    all->greatest = MAX(all->greatest, greatest);
    all->count += count;
}

static void summarize_doubles(const double *values, i64 count, Summary *all) {
    double finite = 0, least = INFINITY, greatest = -INFINITY, mean = 0, squares = 0;
    for (i64 i = 0; i < count; i++) {
        if (isfinite(values[i])) {
            finite++, mean += values[i] / BLOCK;
            least = MIN(least, values[i]), greatest = MAX(greatest, values[i]);
        } else if (isnan(values[i])) all->nans++;
        else all->infinities++;
    }
    if (!finite) return;
    mean = least == greatest ? least : mean * (BLOCK / finite);
    for (i64 i = 0; i < count; i++) squares += isfinite(values[i]) ? (values[i] - mean) * (values[i] - mean) : 0;
    merge(all, finite, least, greatest, mean, squares);
}

INLINE int summarize_floats(const float *values, Summary *all) {
    float lows[LANES], highs[LANES], sums[LANES] = {0}, rests[LANES] = {0}, squared[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++) lows[lane] = highs[lane] = values[lane];
    for (int i = 0; i < BLOCK; i += LANES)
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            float value = values[i + lane];
            lows[lane] = MIN(lows[lane], value), highs[lane] = MAX(highs[lane], value), sums[lane] += value;
        }
    float least = lows[0], greatest = highs[0], near = 0;
    for (int lane = 0; lane < LANES; lane++)
        least = MIN(least, lows[lane]), greatest = MAX(greatest, highs[lane]), near += sums[lane];
    near /= BLOCK;
    if (!isfinite(near)) return 0;
    if (least == greatest) return merge(all, BLOCK, least, least, least, 0), 1;

    for (int i = 0; i < BLOCK; i += LANES)
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            float distance = values[i + lane] - near;
            rests[lane] += distance, squared[lane] += distance * distance;
        }
    double rest = 0, squares = 0;
    for (int lane = 0; lane < LANES; lane++) rest += rests[lane], squares += squared[lane];
    if (!(squares > 1e-30 && squares < 1e38)) return 0;
    return merge(all, BLOCK, least, greatest, near + rest / BLOCK, squares - rest * rest / BLOCK), 1;
}

INLINE int compare_floats(const float *first, const float *second, float tolerance, Difference *all) {
    float largest[LANES] = {0}, sums[LANES] = {0};
    int changed[LANES] = {0};
    for (int i = 0; i < BLOCK; i += LANES)
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            float distance = fabsf(first[i + lane] - second[i + lane]);
            largest[lane] = MAX(largest[lane], distance), sums[lane] += distance, changed[lane] += distance > tolerance;
        }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    if (!isfinite(sum)) return 0;
    for (int lane = 0; lane < LANES; lane++)
        all->largest = MAX(all->largest, largest[lane]), all->changed += changed[lane];
    return 1;
}

static void compare_doubles(const double *first, const double *second, i64 count, double tolerance, Difference *all) {
    for (i64 i = 0; i < count; i++) {
        if (first[i] == second[i] || (isnan(first[i]) && isnan(second[i]))) continue;
        double distance = isnan(first[i] - second[i]) ? INFINITY : fabs(first[i] - second[i]);
        all->largest = MAX(all->largest, distance), all->changed += distance > tolerance;
    }
}

static FOR_VECTORS int summarize_vectors(const float *values, Summary *all) { return summarize_floats(values, all); }

static FOR_VECTORS int compare_vectors(const float *first, const float *second, float tolerance, Difference *all) {
    return compare_floats(first, second, tolerance, all);
}

EXPORT void sb_summarize(const u8 *values, i64 count, int type, Summary *all) {
    _Alignas(64) float floats[BLOCK];
    double doubles[BLOCK];
    for (; count > 0; count -= BLOCK, values += MIN(count + BLOCK, BLOCK) * float_width(type)) {
        if (count >= BLOCK && type != FLOAT64) {
            const float *block = widened(floats, values, BLOCK, type, FLOAT32);
            if (instructions >= VECTORS ? summarize_vectors(block, all) : summarize_floats(block, all)) continue;
        }
        summarize_doubles(widened(doubles, values, MIN(count, BLOCK), type, FLOAT64), MIN(count, BLOCK), all);
    }
}

EXPORT void sb_compare(
    const u8 *firsts, int first_type, const u8 *seconds, int second_type, i64 count, double tolerance, Difference *all
) {
    _Alignas(64) float floats[2][BLOCK];
    double doubles[2][BLOCK];
    // Rounded down, so that a float32 is above this exactly when it is above the tolerance.
    float bound = (float)tolerance;
    if (bound > tolerance) {
        u32 bits;
        memcpy(&bits, &bound, 4), bits--, memcpy(&bound, &bits, 4);
    }
    for (i64 at = 0; at < count; at += BLOCK) {
        const u8 *first = firsts + at * float_width(first_type), *second = seconds + at * float_width(second_type);
        i64 size = MIN(count - at, BLOCK);
        if (first_type == second_type && !memcmp(first, second, size * float_width(first_type))) continue;
        if (size == BLOCK && first_type != FLOAT64 && second_type != FLOAT64) {
            const float *a = widened(floats[0], first, size, first_type, FLOAT32);
            const float *b = widened(floats[1], second, size, second_type, FLOAT32);
            if (instructions >= VECTORS ? compare_vectors(a, b, bound, all) : compare_floats(a, b, bound, all)) continue;
        }
        const double *a = widened(doubles[0], first, size, first_type, FLOAT64);
        compare_doubles(a, widened(doubles[1], second, size, second_type, FLOAT64), size, tolerance, all);
    }
}

// Adds to 256 counts. Four tables, because a run of one value would wait on one counter.
EXPORT void sb_count_bytes(const u8 *values, i64 count, i64 *counts) {
    i64 tables[4][256] = {{0}}, i = 0;
    for (; i + 4 <= count; i += 4)
        for (int table = 0; table < 4; table++) tables[table][values[i + table]]++;
    for (; i < count; i++) counts[values[i]]++;
    for (int value = 0; value < 256; value++)
        counts[value] += tables[0][value] + tables[1][value] + tables[2][value] + tables[3][value];
}
