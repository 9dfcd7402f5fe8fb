/* A pass that measures the distance between each pair of updates, for a rule's compute_weights. */
#include "broker/aggregate/internal.h"

/* Fixed, so that the distances' bits do not depend on the number of threads. */
enum { MAX_PARTITIONS = 16 };

/* A strip of each of a few updates stays in the first-level cache. */
enum { STRIP_VALUES = 1024, LANE_COUNT = 32 };

typedef struct {
    const fedmq_aggregation_t *aggregation;
    fedmq_completion_t completion;
    size_t partition_count, pair_count, count;
    double *distances; /* squared; `pair_count` for each partition */
    fedmq_update_t *updates[];
} distance_pass_t;

/* The lanes are explicit, so that the order of the sum does not depend on a vector's width. */
FEDMQ_VECTORISED static float compute_strip_distance(const float *a, const float *b)
{
    typedef float lanes_t __attribute__((vector_size(LANE_COUNT / 2 * sizeof(float)), aligned(4)));
    lanes_t sums[2] = {};
    for (size_t offset = 0; offset < STRIP_VALUES; offset += LANE_COUNT) {
        for (size_t half = 0; half < 2; half++) {
            size_t i = offset + half * LANE_COUNT / 2;
            __builtin_prefetch(a + i + STRIP_VALUES, false, 2);
            lanes_t difference = *(const lanes_t *)(a + i) - *(const lanes_t *)(b + i);
            sums[half] += difference * difference;
        }
    }
    lanes_t sum = sums[0] + sums[1];
    float total = 0;
    for (size_t i = 0; i < 4; i++)
        total += (sum[i] + sum[i + 4]) + (sum[i + 8] + sum[i + 12]);
    return total;
}

static bool is_f32_tile(const distance_pass_t *self, size_t begin, size_t end)
{
    const fedmq_layout_t *layout = self->aggregation->layout;
    bool is_uniform = end - begin == FEDMQ_TILE_BYTES &&
                      fedmq_layout_locate(layout, begin)->dtype == FEDMQ_F32 &&
                      fedmq_layout_locate(layout, end - 1)->dtype == FEDMQ_F32;
    for (size_t i = 1; i < self->count; i++)
        is_uniform &= self->updates[i]->is_diff == self->updates[0]->is_diff;
    return is_uniform;
}

/* The common case needs neither the base nor doubles, and is twice as fast. False, with `distances`
 * unchanged, on a NaN, an Inf or an overflow. */
static bool compare_f32_tile(const distance_pass_t *self, double *distances, const uint8_t **tiles,
                             double *tile_distances)
{
    memset(tile_distances, 0, self->pair_count * sizeof *tile_distances);
    double total = 0;
    for (size_t offset = 0; offset < FEDMQ_TILE_BYTES / sizeof(float); offset += STRIP_VALUES)
        for (size_t a = 1; a < self->count; a++)
            for (size_t b = 0; b < a; b++)
                tile_distances[fedmq_get_pair_index(a, b)] += compute_strip_distance(
                    (const float *)tiles[a] + offset, (const float *)tiles[b] + offset);
    for (size_t pair = 0; pair < self->pair_count; pair++)
        total += tile_distances[pair];
    for (size_t pair = 0; isfinite(total) && pair < self->pair_count; pair++)
        distances[pair] += tile_distances[pair];
    return isfinite(total);
}

static void compare_tile(const distance_pass_t *self, double *distances, size_t begin, size_t end,
                         const uint8_t **tiles, double (*rows)[FEDMQ_BLOCK_VALUES])
{
    fedmq_block_t block;
    for (fedmq_block_start(&block, &self->aggregation->step->segment_map, begin, end);
         fedmq_block_next(&block);) {
        for (size_t a = 0; block.role != FEDMQ_NOT_FLOAT && a < self->count; a++) {
            fedmq_block_compute_delta(&block, tiles[a] + (block.offset - begin),
                                      self->updates[a]->is_diff, rows[a]);
            for (size_t b = 0; b < a; b++)
                distances[fedmq_get_pair_index(a, b)] +=
                    fedmq_compute_squared_distance(rows[a], rows[b], block.count);
        }
    }
}

static bool compare_partition(void *user, fedmq_partition_t partition, fedmq_error_t *err)
{
    const distance_pass_t *self = user;
    size_t count = self->count, rows_bytes = count * sizeof(double[FEDMQ_BLOCK_VALUES]);
    FEDMQ_AUTO(fedmq_buffer_release)
    fedmq_buffer_t *scratch =
        fedmq_buffer_new(nullptr, rows_bytes + count * FEDMQ_SPOOL_RECORD_BYTES, err);
    FEDMQ_AUTO_FREE const uint8_t **tiles = fedmq_alloc(count, sizeof *tiles);
    FEDMQ_AUTO_FREE double *tile_distances = fedmq_alloc(self->pair_count, sizeof *tile_distances);
    double *distances = self->distances + partition.index * self->pair_count;
    for (size_t begin = partition.begin, end; scratch && begin < partition.end; begin = end) {
        end = FEDMQ_MIN(begin + FEDMQ_TILE_BYTES, partition.end);
        for (size_t i = 0; i < count; i++) {
            uint8_t *record = scratch->data + rows_bytes + i * FEDMQ_SPOOL_RECORD_BYTES;
            if (!(tiles[i] = fedmq_update_read(self->updates[i], begin, end, record, err)))
                return false;
        }
        if (!is_f32_tile(self, begin, end) ||
            !compare_f32_tile(self, distances, tiles, tile_distances))
            compare_tile(self, distances, begin, end, tiles, (void *)scratch->data);
    }
    return scratch != nullptr;
}

static void assign_weights(void *user, const fedmq_error_t *failure)
{
    distance_pass_t *self = user;
    const fedmq_aggregation_rule_t *rule = &self->aggregation->rule;
    for (size_t partition = 1; partition < self->partition_count; partition++)
        for (size_t pair = 0; pair < self->pair_count; pair++)
            self->distances[pair] += self->distances[partition * self->pair_count + pair];
    FEDMQ_AUTO_FREE double *weights = fedmq_alloc(self->count, sizeof *weights);
    fedmq_error_t err;
    if (!failure && !rule->compute_weights(rule, self->distances, self->count, weights, &err))
        failure = &err;
    for (size_t i = 0; i < self->count; i++)
        self->updates[i]->weight = weights[i];
    self->completion.run(self->completion.owner, failure);
    free(self->distances);
    free(self);
}

void fedmq_aggregation_compute_weights(const fedmq_aggregation_t *self,
                                       const fedmq_updates_t *updates,
                                       fedmq_completion_t completion)
{
    distance_pass_t *pass = fedmq_alloc(1, sizeof *pass + updates->count * sizeof *pass->updates);
    pass->aggregation = self;
    pass->completion = completion;
    for (size_t i = 0; i < updates->count; i++)
        if (updates->items[i]->weight > 0)
            pass->updates[pass->count++] = updates->items[i];
    size_t bytes = self->layout->bytes;
    pass->partition_count = FEDMQ_MAX(FEDMQ_MIN(fedmq_count_tiles(bytes), MAX_PARTITIONS), 1);
    pass->pair_count = fedmq_get_pair_index(pass->count, 0);
    pass->distances = fedmq_alloc(pass->partition_count * pass->pair_count, sizeof(double));
    fedmq_parallel_for(self->budget->pool,
                       (fedmq_parallel_for_t){bytes, pass->partition_count, compare_partition,
                                              assign_weights, pass});
}
