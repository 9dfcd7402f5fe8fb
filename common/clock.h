/* The monotonic clock. */
#pragma once

#include <stdint.h>

uint64_t fedmq_get_time_us(void);

static inline uint64_t fedmq_get_time_ms(void)
{
    return fedmq_get_time_us() / 1000;
}
