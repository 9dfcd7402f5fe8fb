/* Compiles a loop over doubles for each vector width; the loader selects one version. Element-wise
 * IEEE arithmetic gives the same bits in every version. */
#pragma once

/* The ifunc resolver would run before ThreadSanitizer has initialized. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define FEDMQ_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FEDMQ_VECTORISED
#endif
