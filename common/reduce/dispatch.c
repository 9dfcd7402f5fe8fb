#include "common/alloc.h"
#include "common/reduce/combine.h"
#include "common/reduce/kernel.h"

const fedmq_kernel_set_t *fedmq_get_kernel_set(size_t index)
{
    static const fedmq_kernel_set_t *const kernel_sets[] = {
#if defined(__x86_64__)
        &fedmq_kernels_avx512,
        &fedmq_kernels_avx2,
#elif defined(__aarch64__)
        &fedmq_kernels_neon,
#endif
        &fedmq_kernels_baseline,
    };
    for (size_t i = 0; i < FEDMQ_COUNT(kernel_sets); i++) {
        if (kernel_sets[i]->is_supported() && index-- == 0)
            return kernel_sets[i];
    }
    return nullptr;
}

void fedmq_combine(fedmq_reduction_t reduction, fedmq_dtype_t dtype, uint8_t *into,
                   const uint8_t *values, size_t bytes)
{
    fedmq_get_kernel_set(0)->combine(reduction, dtype, into, values, bytes);
}
