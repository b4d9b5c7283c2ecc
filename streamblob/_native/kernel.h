// What a GPU does to a buffer that has crossed the link. Each thread works alone, so this is plain C.
#pragma once
#include "elements.h"

// How a record's bytes are stored; docs/specification.md specifies each.
enum { RAW, TIERED, REPEATED };
#define MAX_TIERS 4
// One thread unpacks this many values, or moves this many elements.
#define UNPACKED_BY_THREAD 512
#define MOVED_BY_THREAD 32

// A packed record that has been found well formed. The parts of a tiered one are at these offsets.
typedef struct {
    u32 length, values;
    u8 encoding, width, tiers, bits[MAX_TIERS];
    u32 tables[MAX_TIERS], codes[MAX_TIERS], escapes[MAX_TIERS], low_halves, signs, escaped;
} Packed;

// A launch does one step of every job, since a box may be of bytes that the first step unpacks.
enum { UNPACKING, MOVING, STEPS };

typedef struct {
    i64 first_thread[STEPS], is_move;
    union {
        // For each thread but the first, `index` has how many values escaped each tier before its own.
        struct { const u8 *payload; const u32 *index; u8 *target; Packed packed; } unpack;
        struct { Box box; Losses losses; i64 target; } move;
    };
} Job;

#ifdef __CUDACC__
#define COUNT(counter, amount) atomicAdd((u64 *)&(counter), (u64)(amount))
#else
#define COUNT(counter, amount) ((counter) += (amount))
#endif

// The top 16 bits of a value, from its symbol and the byte that has its sign and mantissa.
INLINE u16 joined(u8 symbol, u8 sign) {
    u16 turned = (u16)(symbol << 8 | sign);
    return (u16)(turned >> 1 | turned << 15);
}

INLINE void unpack_block(const Job *job, i64 block) {
    const Packed packed = job->unpack.packed;
    const u8 *payload = job->unpack.payload;
    u8 *target = job->unpack.target;
    u32 first = (u32)block * UNPACKED_BY_THREAD, next[MAX_TIERS + 1] = {first};
    for (int tier = 0; tier < packed.tiers && block; tier++) next[tier + 1] = job->unpack.index[(block - 1) * packed.tiers + tier];
    for (u32 at = first; at < packed.values && at < first + UNPACKED_BY_THREAD; at++) {
        if (packed.encoding == REPEATED) {
            target[at] = payload[at % packed.length];
            continue;
        }
        int tier = 0;
        u32 code = 0;
        for (; tier < packed.tiers; tier++) {
            u32 place = next[tier]++, bits = packed.bits[tier];
            const u64 *planes = (const u64 *)(payload + packed.codes[tier]) + place / 64 * bits;
            code = 0;
            for (u32 bit = 0; bit < bits; bit++) code |= (u32)(planes[bit] >> place % 64 & 1) << bit;
            if (code != (1u << bits) - 1) break;
        }
        u8 symbol = payload[tier < packed.tiers ? packed.tables[tier] + code : packed.escaped + next[tier]++];
        if (packed.width == 1) target[at] = symbol;
        else if (packed.width == 2) ((u16 *)target)[at] = joined(symbol, payload[packed.signs + at]);
        else ((u32 *)target)[at] = (u32)joined(symbol, payload[packed.signs + at]) << 16 | ((const u16 *)(payload + packed.low_halves))[at];
    }
}

INLINE i64 threads_in_row(const Box *box) { return (box->count + MOVED_BY_THREAD - 1) / MOVED_BY_THREAD; }

INLINE void move_elements_of(Job *job, i64 thread) {
    const Box box = job->move.box;
    i64 row = thread / threads_in_row(&box), first = thread % threads_in_row(&box) * MOVED_BY_THREAD;
    Losses losses = {0, 0};
    for (i64 at = first; at < box.count && at < first + MOVED_BY_THREAD; at++)
        convert_element(box.target + row * box.target_row_step + at * box.target_step,
                        box.source + row * box.row_step + at * box.step, (int)box.width, (int)box.operation, &losses);
    if (losses.overflows) COUNT(job->move.losses.overflows, losses.overflows);
    if (losses.underflows) COUNT(job->move.losses.underflows, losses.underflows);
}

INLINE void run_thread(Job *jobs, i64 count, i64 step, i64 thread) {
    while (count > 1) {
        i64 half = count / 2;
        if (jobs[half].first_thread[step] <= thread) jobs += half, count -= half;
        else count = half;
    }
    if (step == UNPACKING) unpack_block(jobs, thread - jobs->first_thread[step]);
    else move_elements_of(jobs, thread - jobs->first_thread[step]);
}

#ifdef __CUDACC__
extern "C" __global__ void run_jobs(Job *jobs, i64 count, i64 step, i64 threads) {
    i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread < threads) run_thread(jobs, count, step, thread);
}
#endif
