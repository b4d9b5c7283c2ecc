// Finds, checks and applies the changes to one block, as docs/specification.md specifies a sparse record.
#include "internal.h"

#define HEADER 4
#define TRAILER 8
#define MAX_LOW_BITS 19
// Each list takes the next magnitudes: 1, then 2 and 3, 4 to 11, 12 to 139, and all others.
static const u32 VALUE_BITS[] = {1, 2, 4, 8, 32};

static void lay_out(List *list, u32 at, u32 values) {
    list->fields = at + HEADER;
    list->marks = list->fields + (list->count * (list->low_bits + list->value_bits) + 7) / 8;
    list->end = list->marks + (list->count ? (list->count + ((values - 1) >> list->low_bits) + 7) / 8 : 0);
}

INLINE u32 value_at(const u8 *bytes, u64 at, int width) {
    return width == 1 ? bytes[at] : width == 2 ? ((const any_u16 *)bytes)[at] : ((const any_u32 *)bytes)[at];
}

INLINE u32 count_marks(const u8 *payload, const List *list, u32 first, u32 stop) {
    u32 count = 0;
    for (u32 word = first; word < stop; word++) count += __builtin_popcountll(marks_in(payload, list, word));
    return count;
}

// Taken by value, so that a write to the block cannot be thought to change the list.
INLINE void apply(const u8 *payload, List list, u8 *block, u32 undoes, int width) {
    for (u32 word = 0, number = 0; word < words_of_marks(&list); word++)
        for (u64 marks = marks_in(payload, &list, word); marks; marks &= marks - 1, number++) {
            u64 field = field_of(payload, &list, number), at = position_of(&list, field, number, 64 * word + __builtin_ctzll(marks));
            u32 value = value_at(block, at, width) + difference_of(&list, field, undoes);
            memcpy(block + at * width, &value, width);
        }
}

// Bit i is set if value i differs.
INLINE u64 differing_plainly(const u8 *old, const u8 *new, u32 count, int width) {
    u64 bits = 0;
    for (u32 i = 0; i < count; i += 8 / width)
        if (count - i < 8u / width || memcmp(old + i * width, new + i * width, 8))
            for (u32 j = i; j < MIN(count, i + 8 / width); j++) bits |= (u64)(value_at(old, j, width) != value_at(new, j, width)) << j;
    return bits;
}

#if defined(__x86_64__)
FOR_VECTORS INLINE u64 differing_vectors(const u8 *old, const u8 *new, u32 count, int width) {
    if (count < 64) return differing_plainly(old, new, count, width);
    u64 same = 0;
    for (int i = 0; i < 2 * width; i++) {
        __m256i a = _mm256_loadu_si256((const void *)(old + 32 * i)), b = _mm256_loadu_si256((const void *)(new + 32 * i));
        u32 bytes = (u32)_mm256_movemask_epi8(width == 1 ? _mm256_cmpeq_epi8(a, b) : width == 2 ? _mm256_cmpeq_epi16(a, b) : _mm256_cmpeq_epi32(a, b));
        same |= (u64)_pext_u32(bytes, 0xFFFFFFFF / ((1u << width) - 1)) << 32 / width * i;
    }
    return ~same;
}
#else
#define differing_vectors differing_plainly
#endif

// A change has its position in the lower half. The upper is 2 * (magnitude - 1) + sign.
INLINE u64 change_at(const u8 *old, const u8 *new, u32 at, int width) {
    u32 difference = value_at(new, at, width) - value_at(old, at, width), sign = difference >> (8 * width - 1) & 1;
    return (u64)(((difference - 1 + sign) ^ -sign) << (33 - 8 * width) >> (32 - 8 * width) | sign) << 32 | at;
}

// The positions that differ come first, four at a time whether or not there are as many: branches cost more.
#define FIND(name, width) \
    for (u32 first = 0; first < values && count <= most; first += 64) { \
        u64 bits = differing_##name(old + first * width, new + first * width, MIN(64, values - first), width); \
        u64 *next = changes + count; \
        for (count += __builtin_popcountll(bits); bits; next += 4) \
            for (int i = 0; i < 4; i++, bits &= bits - 1) next[i] = first + __builtin_ctzll(bits | 1ull << 63); \
    } \
    for (u32 i = 0; i < count && count <= most; i++) changes[i] = change_at(old, new, (u32)changes[i], width);

// Bits are kept in a register and stored at each step, since reading back a part of a store stalls.
INLINE void write_list(u8 *payload, List list, const u64 *changes) {
    u8 *next = payload + list.fields;
    u64 pending = 0;
    for (u32 i = 0, held = 0; i < list.count; i++) {
        u64 value = (changes[i] >> 32) - 2 * (list.least - 1);
        pending |= (value << list.low_bits | (changes[i] & ((1u << list.low_bits) - 1))) << held;
        memcpy(next, &pending, 8);
        held += list.low_bits + list.value_bits, next += held / 8, pending >>= held & ~7, held %= 8;
    }
    memset(payload + list.marks, 0, list.end - list.marks);
    for (u32 i = 0, word = 0; i < list.count; i++) {
        u32 mark = ((u32)changes[i] >> list.low_bits) + i;
        pending = (pending & -(u64)(i && mark / 64 == word)) | 1ull << mark % 64, word = mark / 64;
        memcpy(payload + list.marks + 8 * word, &pending, 8);
    }
}

// Returns the payload's length, or 0 if it would be longer than `most`.
INLINE u32 write_lists(u8 *payload, u64 *changes, u64 *taken, u32 count, u32 values, u32 width, u32 most) {
    List list = {.least = 1};
    for (int number = 0; count; number++, list.least += 1u << (list.value_bits - 1)) {
        u64 limit = 2ull * (list.least - 1) + (1ull << VALUE_BITS[number]), all_bits = 1;
        u32 left = list.count = 0;
        for (u32 i = 0, found = 0; i < count; i++, list.count = found) {
            u64 change = taken[found] = changes[left] = changes[i], fits = change >> 32 < limit;
            found += fits, left += !fits;
        }
        list.value_bits = VALUE_BITS[number], count = left;
        if (!left) {
            for (u32 i = 0; i < list.count; i++) all_bits |= (taken[i] >> 32) - 2 * (list.least - 1);
            list.value_bits = 64 - __builtin_clzll(all_bits);
        }
        for (list.low_bits = 0; list.count && (u64)list.count << (list.low_bits + 1) < values;) list.low_bits++;
        u32 at = list.end, header = list.count | list.low_bits << 20 | list.value_bits << 25;
        lay_out(&list, at, values);
        if (list.end + TRAILER > most) return 0;
        memcpy(payload + at, &header, HEADER);
        write_list(payload, list, taken);
    }
    memcpy(payload + list.end, &(u64){width}, TRAILER);
    return list.end + TRAILER;
}

#define VARIANTS(FOR, name) \
    FOR static u32 count_##name(const u8 *payload, const List *list, u32 first, u32 stop) { return count_marks(payload, list, first, stop); } \
    FOR static void apply_##name(const u8 *payload, List list, u8 *block, u32 undoes) { \
        if (list.width == 2 && list.value_bits == 1 && list.least == 1 && !undoes) apply(payload, list, block, 0, 2); \
        else if (list.width == 2) apply(payload, list, block, undoes, 2); \
        else if (list.width == 4) apply(payload, list, block, undoes, 4); \
        else apply(payload, list, block, undoes, 1); \
    } \
    FOR static u32 find_##name(const u8 *old, const u8 *new, u32 values, u32 width, u32 most, u64 *changes) { \
        u32 count = 0; \
        if (width == 1) { FIND(name, 1) } else if (width == 2) { FIND(name, 2) } else { FIND(name, 4) } \
        return count; \
    } \
    FOR static u32 write_##name(u8 *payload, u64 *changes, u64 *taken, u32 count, u32 values, u32 width, u32 most) { \
        return write_lists(payload, changes, taken, count, values, width, most); \
    }
VARIANTS(, plainly)
#ifdef FOR_VECTORS
VARIANTS(FOR_VECTORS, vectors)
#endif
#define VARIANT(name) BEST(name##_plainly, name##_vectors, name##_vectors)

// A block that changed all over is stored whole: that is quicker to write and to read, and needs no base.
Outcome differ(const u8 *new, u8 *old, i64 size, i64 width, i64 packed_width, u8 *workspace) {
    u64 *changes = (u64 *)workspace, *taken = (u64 *)(workspace + WORKSPACE_PART);
    u32 values = (u32)(size / width), most = (u32)(size / MAX(4, 2 * width));
    u32 count = VARIANT(find)(old, new, values, (u32)width, most, changes);
    if (!count) return (Outcome){SPARSE, 0, 0};
    u8 *payload = workspace + 2 * WORKSPACE_PART;
    u32 length = count > most ? 0 : VARIANT(write)(payload, changes, taken, count, values, (u32)width, (u32)size - 1);
    if (!length) return pack(new, size, packed_width, old, workspace);
    memcpy(old, payload, length);
    return (Outcome){SPARSE, length, crc32_update(0, old, length)};
}

// Only the last marks can stand for a position past the block.
static int ends_within(const u8 *payload, const List *list, u32 values) {
    for (i64 mark = 8ll * (list->end - list->marks) - 1, number = list->count - 1ll; number >= 0 && mark - number >= values >> list->low_bits; mark--)
        if (payload[list->marks + mark / 8] >> mark % 8 & 1) {
            if (position_of(list, field_of(payload, list, (u32)number), (u32)number, (u32)mark) >= values) return 0;
            number--;
        }
    return 1;
}

int read_lists(const u8 *payload, i64 length, i64 size, List lists[MAX_LISTS]) {
    u64 width = length < TRAILER ? 0 : word_at(payload + length - TRAILER);
    if ((width != 1 && width != 2 && width != 4) || size % width) return MALFORMED;
    u32 values = (u32)(size / width), end = (u32)length - TRAILER;
    int count = 0;
    for (u32 at = 0, least = 1; at < end; count++) {
        u32 header = (u32)word_at(payload + at);
        List list = {header & 0xFFFFF, header >> 20 & 31, header >> 25, least, (u32)width, 0, 0, 0};
        if (count == MAX_LISTS || list.count > values || list.low_bits > MAX_LOW_BITS || list.value_bits < 1 || list.value_bits > 32) return MALFORMED;
        lay_out(&list, at, values);
        if (list.end > end || VARIANT(count)(payload, &list, 0, words_of_marks(&list)) != list.count || !ends_within(payload, &list, values))
            return MALFORMED;
        lists[count] = list, at = list.end, least += 1u << (list.value_bits - 1);
    }
    return count;
}

void apply_list(const u8 *payload, const List *list, u8 *block, int undoes) { VARIANT(apply)(payload, *list, block, (u32)undoes); }

void index_marks(const u8 *payload, const List *list, u32 *index) {
    for (u32 word = 0, before = 0, words = words_of_marks(list); word < words; word += PATCHED_BY_THREAD)
        *index++ = before, before += VARIANT(count)(payload, list, word, MIN(words, word + PATCHED_BY_THREAD));
}
