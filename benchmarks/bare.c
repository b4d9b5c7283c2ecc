// The least that a verified load must do: read files into fresh huge pages, and checksum them.
#include "../streamblob/_native/internal.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#define RUN (16 << 20)

typedef struct { int descriptor; u8 *target; i64 size, piece, next; u32 crcs; } File;
typedef struct { File *files; int count, error; } Work;

static void *work(void *argument) {
    Work *all = argument;
    for (File *file = all->files; file < all->files + all->count; file++)
        for (i64 start; (start = __atomic_fetch_add(&file->next, RUN, __ATOMIC_RELAXED)) < file->size;)
            for (i64 at = start; at < MIN(start + RUN, file->size); at += file->piece) {
                i64 length = pread(file->descriptor, file->target + at, file->piece, at);
                if (length < MIN(file->piece, file->size - at)) __atomic_store_n(&all->error, length < 0 ? errno : EIO, __ATOMIC_RELAXED);
                else __atomic_fetch_xor(&file->crcs, crc32_update(0, file->target + at, length), __ATOMIC_RELAXED);
            }
    return NULL;
}

// Returns the errno of a read that failed, or 0.
EXPORT int read_and_sum(int count, const int *descriptors, u8 **targets, const i64 *sizes, i64 piece, int threads) {
    File files[count];
    pthread_t ids[threads];
    Work all = {files, count, 0};
    for (int i = 0; i < count; i++) files[i] = (File){descriptors[i], targets[i], sizes[i], piece, 0, 0};
    for (int i = 0; i < threads; i++) pthread_create(ids + i, NULL, work, &all);
    for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
    return all.error;
}
