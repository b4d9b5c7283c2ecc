// What the C files share.
#pragma once
#define _GNU_SOURCE
#include <string.h>

#include "program.h"

// Each level has all that those before it have. A library is built for any processor and asks at run time.
enum { PORTABLE, VECTORS, WIDE_VECTORS };
extern int instructions;

#if defined(__x86_64__)
#include <immintrin.h>
#define FOR_VECTORS __attribute__((target("avx2,pclmul,f16c,bmi2,popcnt")))
#define FOR_WIDE_VECTORS \
    __attribute__((target("avx2,pclmul,f16c,bmi2,popcnt,avx512f,avx512bw,avx512vbmi,avx512vbmi2,vpclmulqdq")))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define FOR_VECTORS
#endif

#define TRY(call) do { i64 failure = (call); if (failure) return failure; } while (0)

u32 crc32_update(u32 crc, const u8 *bytes, i64 length);
// What a CRC contributes to that of a range which goes on for `length` more bytes.
u32 crc32_shift(u32 crc, i64 length);

void move_on_host(const Box *box, Losses *losses);

// One worker's way through one execution.
typedef struct {
    Execution *execution;
    Worker *worker;
    i64 clock;
    i64 check;  // the one being summed, and its sum so far
    u32 crc;
    i64 gpu, turn, staged;                           // the current GPU and pinned buffer, and the bytes used of that
    u64 unmarked, undrained, busy_on[MAX_PINNED];  // sets of GPUs
} State;

// Charges the time since the last lap to this stage.
void lap(State *state, int stage);

int goes_to_gpu_as_it_is(const Move *move);
i64 take_pinned(State *state, u8 **buffer);
i64 release_pinned(State *state);
i64 move_to_gpu(State *state, i64 gpu, Box box, int as_it_is, Losses *losses);
i64 fetch_from_gpu(State *state, i64 gpu, u8 *target, u64 source, i64 length);
i64 drain(State *state);
