#include "common/buffer.h"

#include "common/alloc.h"

#include <pthread.h>
#include <sys/mman.h>

enum { CACHE_LINE_BYTES = 64, HUGE_PAGE_BYTES = 2 << 20 };

struct fedmq_buffer_pool {
    pthread_mutex_t lock;
    fedmq_buffer_t *free_buffers; /* most recently released first, for cache locality */
    atomic_size_t references;     /* the owner's, and one for each buffer in use */
    atomic_size_t trim_count;
};

/* Large buffers bypass malloc, whose thresholds belong to the host program. */
static bool is_mapped(size_t capacity_bytes)
{
    return capacity_bytes >= HUGE_PAGE_BYTES;
}

static uint8_t *allocate_memory(size_t capacity_bytes)
{
    if (!is_mapped(capacity_bytes))
        return aligned_alloc(CACHE_LINE_BYTES, capacity_bytes);
    void *data =
        mmap(nullptr, capacity_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return nullptr;
    madvise(data, capacity_bytes, MADV_HUGEPAGE);
    return data;
}

static void free_buffer_list(fedmq_buffer_t *buffer)
{
    while (buffer) {
        fedmq_buffer_t *next = buffer->next_free;
        if (is_mapped(buffer->capacity_bytes))
            munmap(buffer->data, buffer->capacity_bytes);
        else
            free(buffer->data);
        free(buffer);
        buffer = next;
    }
}

static void move_buffer(fedmq_buffer_t **from, fedmq_buffer_t **to)
{
    fedmq_buffer_t *buffer = *from;
    *from = buffer->next_free;
    buffer->next_free = *to;
    *to = buffer;
}

static fedmq_buffer_t *acquire_free_buffer(fedmq_buffer_pool_t *self, size_t capacity_bytes)
{
    fedmq_buffer_t *found = nullptr, *evicted = nullptr;
    pthread_mutex_lock(&self->lock);
    fedmq_buffer_t **link = &self->free_buffers;
    while (*link && (*link)->capacity_bytes != capacity_bytes)
        link = &(*link)->next_free;
    if (*link)
        move_buffer(link, &found);
    for (size_t evicted_bytes = 0;
         !found && self->free_buffers && evicted_bytes < capacity_bytes;) {
        evicted_bytes += self->free_buffers->capacity_bytes;
        move_buffer(&self->free_buffers, &evicted);
    }
    pthread_mutex_unlock(&self->lock);
    free_buffer_list(evicted);
    return found;
}

static void release_pool(fedmq_buffer_pool_t *self)
{
    if (atomic_fetch_sub(&self->references, 1) > 1)
        return;
    free_buffer_list(self->free_buffers);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

fedmq_buffer_t *fedmq_buffer_new(fedmq_buffer_pool_t *buffer_pool, size_t bytes, fedmq_error_t *err)
{
    size_t unit_bytes = is_mapped(bytes) ? HUGE_PAGE_BYTES : CACHE_LINE_BYTES;
    size_t capacity_bytes = (FEDMQ_MAX(bytes, 1) + unit_bytes - 1) / unit_bytes * unit_bytes;
    fedmq_buffer_t *self = buffer_pool ? acquire_free_buffer(buffer_pool, capacity_bytes) : nullptr;
    if (!self) {
        uint8_t *data = allocate_memory(capacity_bytes);
        if (!data)
            return fedmq_fail_errno_null(err, "cannot allocate %zu bytes", bytes);
        self = FEDMQ_NEW(fedmq_buffer_t, .data = data, .capacity_bytes = capacity_bytes,
                         .buffer_pool = buffer_pool);
    }
    if (buffer_pool) {
        atomic_fetch_add(&buffer_pool->references, 1);
        self->trim_count = buffer_pool->trim_count;
    }
    self->bytes = bytes;
    atomic_store(&self->references, 1);
    return self;
}

bool fedmq_buffer_reserve(fedmq_buffer_t **self_p, size_t bytes, fedmq_error_t *err)
{
    if (*self_p && (*self_p)->capacity_bytes >= bytes && !fedmq_buffer_is_shared(*self_p)) {
        (*self_p)->bytes = bytes;
        return true;
    }
    fedmq_buffer_release(self_p);
    *self_p = fedmq_buffer_new(nullptr, bytes, err);
    return *self_p != nullptr;
}

fedmq_buffer_t *fedmq_buffer_retain(fedmq_buffer_t *self)
{
    atomic_fetch_add(&self->references, 1);
    return self;
}

void fedmq_buffer_release(fedmq_buffer_t **self_p)
{
    fedmq_buffer_t *self = FEDMQ_TAKE(self_p);
    if (!self || atomic_fetch_sub(&self->references, 1) > 1)
        return;
    fedmq_buffer_pool_t *pool = self->buffer_pool;
    if (pool) {
        pthread_mutex_lock(&pool->lock);
        if (self->trim_count == pool->trim_count)
            move_buffer(&self, &pool->free_buffers);
        pthread_mutex_unlock(&pool->lock);
        release_pool(pool);
    }
    free_buffer_list(self);
}

bool fedmq_buffer_is_shared(const fedmq_buffer_t *self)
{
    return atomic_load(&self->references) > 1;
}

fedmq_buffer_pool_t *fedmq_buffer_pool_new(void)
{
    fedmq_buffer_pool_t *self = fedmq_alloc(1, sizeof *self);
    pthread_mutex_init(&self->lock, nullptr);
    atomic_init(&self->references, 1);
    return self;
}

void fedmq_buffer_pool_trim(fedmq_buffer_pool_t *self)
{
    pthread_mutex_lock(&self->lock);
    fedmq_buffer_t *free_buffers = FEDMQ_TAKE(&self->free_buffers);
    self->trim_count++;
    pthread_mutex_unlock(&self->lock);
    free_buffer_list(free_buffers);
}

void fedmq_buffer_pool_destroy(fedmq_buffer_pool_t **self_p)
{
    fedmq_buffer_pool_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    fedmq_buffer_pool_trim(self);
    release_pool(self);
}
