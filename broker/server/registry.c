/* The drivers and reducers, which the build lists in FEDMQ_DRIVERS and FEDMQ_REDUCERS. */
#include "broker/core/reducer.h"
#include "broker/server/internal.h"

#define REDUCER(name) extern const fedmq_reducer_t fedmq_reducer_##name;
#define DRIVER(name) extern const fedmq_driver_t fedmq_driver_##name;
FEDMQ_REDUCERS FEDMQ_DRIVERS
#undef REDUCER
#undef DRIVER

#define REDUCER(name) &fedmq_reducer_##name,
#define DRIVER(name) &fedmq_driver_##name,
    const fedmq_reducer_t *const fedmq_reducers[] = {FEDMQ_REDUCERS nullptr};
static const fedmq_driver_t *const drivers[] = {FEDMQ_DRIVERS};

const fedmq_driver_t *fedmq_find_driver(const char *name)
{
    for (size_t i = 0; i < FEDMQ_COUNT(drivers); i++)
        if (strcmp(drivers[i]->name, name) == 0)
            return drivers[i];
    return nullptr;
}
