/* Every kernel set quantizes as the first does, which the system tests compare with NumPy. */
#include "tests/mean/samples.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void test_all_kernel_sets_agree(void **)
{
    size_t encoded_count = 0, declined_count = 0;
    for (uint64_t seed = 0; seed < SAMPLE_SEEDS; seed++) {
        for (fedmq_dtype_t dtype = FEDMQ_F64; dtype <= FEDMQ_BF16; dtype++) {
            sample_codes_t expected, actual;
            sample_quantize(dtype, seed, fedmq_get_kernel_set(0), &expected);
            *(expected.is_encoded ? &encoded_count : &declined_count) += 1;
            for (size_t i = 1; fedmq_get_kernel_set(i); i++) {
                sample_quantize(dtype, seed, fedmq_get_kernel_set(i), &actual);
                if (memcmp(&expected, &actual, sizeof actual) != 0) // NOLINT: the bits must agree
                    fail_msg("%s, %s, seed %d", fedmq_get_kernel_set(i)->name,
                             fedmq_dtype_name(dtype), (int)seed);
            }
        }
    }
    assert_true(encoded_count > SAMPLE_SEEDS && declined_count > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_all_kernel_sets_agree)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
