/* The keys "versions" and "stale" of roster.json. */
#include "broker/store/internal.h"

#include <string.h>
#include <time.h>

uint64_t fedmq_roster_versions_get_latest(const fedmq_roster_versions_t *self)
{
    return self->range_count ? self->ranges[self->range_count - 1].last : 0;
}

bool fedmq_roster_versions_contain(const fedmq_roster_versions_t *self, uint64_t version)
{
    for (size_t i = 0; i < self->range_count; i++)
        if (self->ranges[i].first <= version && version <= self->ranges[i].last)
            return true;
    return version == 0;
}

static void merge_oldest_ranges(fedmq_roster_versions_t *self)
{
    self->ranges[1].first = self->ranges[0].first;
    memmove(self->ranges, self->ranges + 1, --self->range_count * sizeof *self->ranges);
}

void store_versions_append(fedmq_roster_versions_t *self, bool extends_last_range)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    uint64_t now_us = (uint64_t)now.tv_sec * 1'000'000 + (uint64_t)now.tv_nsec / 1000;
    uint64_t version = FEDMQ_MAX(now_us, fedmq_roster_versions_get_latest(self) + 1);
    if (!extends_last_range) {
        if (self->range_count == FEDMQ_MAX_VERSION_RANGES)
            merge_oldest_ranges(self);
        self->ranges[self->range_count++].first = version;
    }
    self->ranges[self->range_count - 1].last = version;
}

void store_versions_write(const fedmq_roster_versions_t *self, json_t *document)
{
    if (self->is_stale)
        json_object_set_new(document, "stale", json_true());
    if (self->range_count == 0)
        return;
    json_t *ranges = json_array();
    for (size_t i = 0; i < self->range_count; i++)
        json_array_append_new(ranges, json_pack("[II]", (json_int_t)self->ranges[i].first,
                                                (json_int_t)self->ranges[i].last));
    json_object_set_new(document, "versions", ranges);
}

bool store_versions_read(fedmq_roster_versions_t *self, json_t *document, fedmq_error_t *err)
{
    const json_t *ranges = json_object_get(document, "versions");
    const json_t *stale = json_object_get(document, "stale");
    if (stale && !json_is_boolean(stale))
        return fedmq_reject(err, "\"stale\" must be true or false");
    if (ranges && (!json_is_array(ranges) || json_array_size(ranges) > FEDMQ_MAX_VERSION_RANGES))
        return fedmq_reject(err, "\"versions\" must be a list of at most %d ranges",
                            FEDMQ_MAX_VERSION_RANGES);
    *self = (fedmq_roster_versions_t){.range_count = json_array_size(ranges),
                                      .is_stale = json_is_true(stale)};
    for (size_t i = 0; i < self->range_count; i++) {
        json_int_t first, last;
        if (json_unpack(json_array_get(ranges, i), "[II!]", &first, &last) != 0 || first < 0 ||
            last < first)
            return fedmq_reject(err, "range %zu of \"versions\" must be two ascending integers",
                                i + 1);
        self->ranges[i] = (struct fedmq_version_range){(uint64_t)first, (uint64_t)last};
    }
    return true;
}
