/* The secure aggregation server and client, against each other and against a malicious broker. */
#include "broker/secure/graph.h"
#include "common/alloc.h"
#include "tests/unit/secure_fixture.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static fedmq_error_t err;

static void assert_error_contains(const fedmq_error_t *error, const char *substring)
{
    if (!strstr(error->text, substring))
        fail_msg("\"%s\" does not contain \"%s\"", error->text, substring);
}

static secure_fixture_t *create_fixture(size_t count, size_t threshold, bool has_policy)
{
    return secure_fixture_new(
        (secure_fixture_options_t){count, 300, {.threshold = threshold}, has_policy});
}

/* Makes 30% of the sites from `first` drop out at `step`. Returns the next site's index. */
static size_t drop_sites(secure_fixture_t *fixture, size_t first, fedmq_secure_step_t step)
{
    size_t end = first + (fixture->count - first) * 3 / 10;
    for (size_t i = first; i < end; i++)
        fixture->sites[i].dropout_step = step;
    return end;
}

static void expect_mean(secure_fixture_t *fixture)
{
    if (!secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err))
        fail_msg("%s", err.text);
    for (size_t i = 0; i < fixture->count; i++) {
        fedmq_secure_step_t dropout_step = fixture->sites[i].dropout_step;
        assert_int_equal(fedmq_secure_server_has_counted(fixture->secure_server, i),
                         !dropout_step || dropout_step > FEDMQ_STEP_MASK);
    }
    assert_true(secure_fixture_measure_error(fixture, &err) <= 0x1p-20);
    secure_fixture_destroy(fixture);
}

static void test_tolerates_dropouts_at_each_step(void **)
{
    static const struct {
        size_t count, threshold;
        bool has_policy;
    } cases[] = {
        {2, 2, false}, {10, 4, false}, {10, 7, true}, {FEDMQ_MAX_COMPLETE_SITES + 1, 3, false}};
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        for (fedmq_secure_step_t step = FEDMQ_STEP_NONE; step <= FEDMQ_STEP_UNMASK; step++) {
            secure_fixture_t *fixture =
                create_fixture(cases[i].count, cases[i].threshold, cases[i].has_policy);
            drop_sites(fixture, 0, step);
            expect_mean(fixture);
        }
    }
}

static void test_500_sites_are_within_error_bound(void **)
{
    expect_mean(create_fixture(500, 251, false));
    secure_fixture_t *fixture = create_fixture(500, 251, false);
    drop_sites(fixture, 0, FEDMQ_STEP_MASK);
    expect_mean(fixture);
}

static void test_more_neighbours_tolerate_dropouts_at_all_steps(void **)
{
    secure_fixture_t *fixture = secure_fixture_new(
        (secure_fixture_options_t){500, 300, {.threshold = 100, .neighbours = 200}, false});
    size_t first = drop_sites(fixture, 0, FEDMQ_STEP_KEYS);
    first = drop_sites(fixture, first, FEDMQ_STEP_SHARES);
    drop_sites(fixture, drop_sites(fixture, first, FEDMQ_STEP_MASK), FEDMQ_STEP_UNMASK);
    expect_mean(fixture);
}

static void test_requests_no_shares_below_threshold(void **)
{
    for (fedmq_secure_step_t step = FEDMQ_STEP_KEYS; step <= FEDMQ_STEP_CONFIRM; step++) {
        secure_fixture_t *fixture = create_fixture(10, 8, true);
        drop_sites(fixture, 0, step);
        assert_false(secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err));
        assert_error_contains(&err, "the sites left (7) are fewer than the threshold (8)");
        assert_int_equal(fixture->share_response_count, 0);
        secure_fixture_destroy(fixture);
    }
}

static void test_fails_with_too_few_shares(void **)
{
    secure_fixture_t *fixture = create_fixture(10, 8, false);
    drop_sites(fixture, 0, FEDMQ_STEP_UNMASK);
    assert_false(secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err));
    assert_error_contains(&err, "fewer sites than the threshold (8) gave their shares");
    secure_fixture_destroy(fixture);
}

/* The expected values come from the paper's bounds in exact rational arithmetic. */
static void test_sparse_graph_has_minimum_safe_degree(void **)
{
    static const fedmq_graph_t graphs[] = {{128, 128, 3},   {129, 79, 13},    {500, 99, 35},
                                           {1000, 115, 41}, {10000, 143, 51}, {50000, 151, 54}};
    for (size_t i = 0; i < FEDMQ_COUNT(graphs); i++) {
        fedmq_graph_t graph = fedmq_graph_plan(graphs[i].site_count, 3, 0);
        assert_int_equal(graph.group_size, graphs[i].group_size);
        assert_int_equal(graph.share_threshold, graphs[i].share_threshold);
    }
}

/* Pearson's statistic of one byte of the words, which has 255 degrees of freedom. */
static double compute_chi_square(const uint32_t *words, size_t count, unsigned shift)
{
    double counts[256] = {}, expected = (double)count / 256, sum = 0;
    for (size_t i = 0; i < count; i++)
        counts[words[i] >> shift & 0xFF]++;
    for (size_t i = 0; i < 256; i++)
        sum += (counts[i] - expected) * (counts[i] - expected) / expected;
    return sum;
}

/* Uniform data falls outside these bounds with probability below 10^-9. */
static void assert_uniform(const uint32_t *words, size_t count)
{
    for (unsigned shift = 0; shift < 32; shift += 8)
        assert_in_range((uint64_t)compute_chi_square(words, count, shift), 130, 440);
}

static void test_masked_upload_is_uniform(void **)
{
    enum { COUNT = 1 << 16, TILE = FEDMQ_MASK_TILE_WORDS };
    static uint32_t words[COUNT];
    for (int is_aegis = 0; is_aegis <= fedmq_masks_have_aegis(); is_aegis++) {
        secure_fixture_t *fixture =
            secure_fixture_new((secure_fixture_options_t){3, COUNT, {.threshold = 3}, false});
        fixture->parameters.is_aegis = is_aegis;
        const secure_fixture_site_t *sites = fixture->sites;
        assert_true(secure_fixture_run_until(fixture, FEDMQ_STEP_UNMASK, &err));
        fedmq_input_encode(&sites[0].input, &fixture->word_layout, 0, words, COUNT);
        assert_true(compute_chi_square(words, COUNT, 24) > 10000);
        assert_uniform(sites[0].upload, COUNT);

        /* No stream is used twice, and the sites' own masks hide even the sum. */
        for (size_t i = 0; i < COUNT - TILE; i++)
            words[i] = sites[0].upload[i] - sites[0].upload[i + TILE];
        assert_uniform(words, COUNT - TILE);
        for (size_t i = 0; i < COUNT; i++)
            words[i] = sites[0].upload[i] + sites[1].upload[i] + sites[2].upload[i];
        assert_uniform(words, COUNT);
        expect_mean(fixture);
    }
}

static void test_fixed512_sums_exactly(void **)
{
    static const double parameters[] = {0x1.fffffffffffffp238, 0.1, -3e-50, -0x1.fffffffffffffp238,
                                        -0.1};
    fedmq_fixed512_t sum = {};
    for (size_t i = 0; i < FEDMQ_COUNT(parameters); i++) {
        assert_true(fedmq_fixed512_to_double(fedmq_fixed512_from_double(parameters[i])) ==
                    parameters[i]);
        sodium_add(sum.bytes, fedmq_fixed512_from_double(parameters[i]).bytes, sizeof sum);
    }
    assert_true(fedmq_fixed512_to_double(sum) == -3e-50);
}

/* ---- A malicious broker ---------------------------------------------------------------------- */

/* The start of the value of `key`, after a msgpack header of `header_bytes`. */
static uint8_t *find_value(msgpack_sbuffer message, const char *key, size_t header_bytes)
{
    uint8_t *found = memmem(message.data, message.size, key, strlen(key));
    assert_non_null(found);
    return found + strlen(key) + header_bytes;
}

static msgpack_sbuffer copy_message(msgpack_sbuffer message)
{
    message.data = memcpy(fedmq_alloc(message.size, 1), message.data, message.size);
    return message;
}

static void expect_rejection(secure_fixture_site_t *site, msgpack_sbuffer request,
                             const char *substring)
{
    assert_null(secure_fixture_send_request(site, request).data);
    assert_error_contains(&site->failure, substring);
}

static void test_never_reveals_both_shares_of_a_peer(void **)
{
    secure_fixture_t *fixture = create_fixture(4, 2, false);
    assert_true(secure_fixture_run_until(fixture, FEDMQ_STEP_UNMASK, &err));
    secure_fixture_site_t *site = fixture->sites;
    msgpack_sbuffer request = secure_fixture_build_request(fixture, 0);
    msgpack_sbuffer first = secure_fixture_send_request(site, copy_message(request));
    assert_non_null(first.data);
    for (size_t group_index = 0; group_index < 4; group_index++) {
        msgpack_sbuffer other = copy_message(request);
        find_value(other, "survivors", 2)[group_index] = 0;
        msgpack_sbuffer repeated = secure_fixture_send_request(site, other);
        assert_int_equal(repeated.size, first.size);
        assert_memory_equal(repeated.data, first.data, first.size);
        free(repeated.data);
    }
    ++*find_value(request, "turn", 0);
    expect_rejection(site, copy_message(request), "out of order");
    expect_rejection(site, request, "the site has left this sum");
    free(first.data);
    secure_fixture_destroy(fixture);
}

static void test_rejects_list_below_threshold(void **)
{
    static const fedmq_secure_step_t steps[] = {FEDMQ_STEP_MASK, FEDMQ_STEP_UNMASK};
    for (size_t i = 0; i < FEDMQ_COUNT(steps); i++) {
        secure_fixture_t *fixture = create_fixture(4, 4, false);
        assert_true(secure_fixture_run_until(fixture, steps[i], &err));
        for (size_t site = 0; site < 4; site++) {
            msgpack_sbuffer request = secure_fixture_build_request(fixture, site);
            const char *key = i ? "survivors" : "senders";
            *find_value(request, key, 2) = 0;
            expect_rejection(&fixture->sites[site], request, key);
        }
        secure_fixture_destroy(fixture);
    }
}

/* Removes a peer from site 0's `survivors`, so that site 0 would reveal the peer's other share. */
static void forge_survivors(secure_fixture_t *self, size_t site, bool is_request,
                            msgpack_sbuffer *message)
{
    if (site == 0 && is_request &&
        fedmq_secure_server_get_step(self->secure_server) == FEDMQ_STEP_CONFIRM)
        find_value(*message, "survivors", 2)[*(size_t *)self->user] = 0;
}

static void test_policy_rejects_unconfirmed_survivors(void **)
{
    for (size_t group_index = 0; group_index < 4; group_index++) {
        secure_fixture_t *fixture = create_fixture(4, 3, true);
        fixture->tamper = forge_survivors;
        fixture->user = &group_index;
        assert_true(secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err));
        assert_error_contains(&fixture->sites[0].failure, "survivors");
        assert_int_equal(fixture->share_response_count, 3);
        secure_fixture_destroy(fixture);
    }
}

static void test_policy_requires_confirmation_step(void **)
{
    secure_fixture_t *fixture = create_fixture(3, 3, true);
    assert_true(secure_fixture_run_until(fixture, FEDMQ_STEP_CONFIRM, &err));
    msgpack_sbuffer request = secure_fixture_build_request(fixture, 0);
    *find_value(request, "step", 0) = FEDMQ_STEP_UNMASK;
    expect_rejection(fixture->sites, request, "out of order");
    secure_fixture_destroy(fixture);
}

static void change_keys(secure_fixture_t *self, size_t site, bool is_request,
                        msgpack_sbuffer *message)
{
    if (site == 1 && !is_request &&
        fedmq_secure_server_get_step(self->secure_server) == FEDMQ_STEP_KEYS)
        find_value(*message, "keys", 2)[40] ^= 1;
}

static void change_scale(secure_fixture_t *self, size_t site, bool is_request,
                         msgpack_sbuffer *message)
{
    if (site == 1 && is_request &&
        fedmq_secure_server_get_step(self->secure_server) == FEDMQ_STEP_KEYS)
        find_value(*message, "bounds", 2)[7] = 0x7E;
}

static void expect_no_upload(secure_fixture_t *fixture, const char *substring)
{
    assert_false(secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err));
    assert_error_contains(&fixture->sites[0].failure, substring);
    assert_null(fixture->sites[0].upload);
    secure_fixture_destroy(fixture);
}

static void test_policy_requires_matching_peer_signatures(void **)
{
    const char *unsigned_keys = "the keys of site-1 are not signed";
    secure_fixture_t *fixture = create_fixture(4, 3, true);
    fixture->tamper = change_keys;
    expect_no_upload(fixture, unsigned_keys);

    fixture = create_fixture(4, 3, true);
    fixture->tamper = change_scale;
    expect_no_upload(fixture, unsigned_keys);

    fixture = create_fixture(4, 3, true);
    fixture->sites[1].input.model.bytes[0] = 1;
    expect_no_upload(fixture, unsigned_keys);

    fixture = create_fixture(4, 3, true);
    json_object_del(fixture->sites[0].secure_policy->roster, "site-2");
    expect_no_upload(fixture, "site-2 is not on its roster");

    expect_no_upload(create_fixture(6, 4, true), "6 sites need 5, and the job has 4");
}

static void test_rejects_bound_that_would_overflow(void **)
{
    secure_fixture_t *fixture = create_fixture(3, 2, false);
    fixture->parameters.bounds[0] = 0.99;
    expect_no_upload(fixture, "could overflow");
}

static void test_rejects_sum_at_zero_weight(void **)
{
    secure_fixture_t *fixture = create_fixture(3, 3, true);
    fixture->sites[0].input.weight = 0;
    expect_no_upload(fixture, "its weight is 0");
}

static void test_cohort_has_only_survivors(void **)
{
    static const struct {
        size_t count;
        bool is_sparse;
    } cases[] = {{10, false}, {FEDMQ_MAX_COMPLETE_SITES + 1, true}};
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        size_t count = cases[i].count;
        secure_fixture_t *first = create_fixture(count, 3, false),
                         *same = create_fixture(count - 1, 3, false);
        secure_fixture_t *other = create_fixture(count, 3, false);
        first->sites[count - 1].dropout_step = FEDMQ_STEP_MASK;
        secure_fixture_t *fixtures[] = {first, same, other};
        fedmq_cohort_t cohorts[FEDMQ_COUNT(fixtures)];
        for (size_t c = 0; c < FEDMQ_COUNT(fixtures); c++) {
            assert_true(secure_fixture_run_until(fixtures[c], FEDMQ_STEP_NONE, &err));
            assert_true(
                fedmq_secure_client_get_cohort(fixtures[c]->sites[0].secure_client, &cohorts[c]));
            secure_fixture_destroy(fixtures[c]);
        }
        assert_int_equal(cohorts[0].site_count, count - 1);
        assert_int_equal(cohorts[0].name_count < count - 1, cases[i].is_sparse);
        assert_true(fedmq_cohorts_match(&cohorts[0], &cohorts[1]));
        assert_false(fedmq_cohorts_match(&cohorts[0], &cohorts[2]));
        cohorts[1].names[0][0] = 'a';
        assert_int_equal(fedmq_cohorts_match(&cohorts[0], &cohorts[1]), cases[i].is_sparse);
    }
}

static void change_shares(secure_fixture_t *self, size_t site, bool is_request,
                          msgpack_sbuffer *message)
{
    if (site == 0 && !is_request &&
        fedmq_secure_server_get_step(self->secure_server) == FEDMQ_STEP_UNMASK)
        find_value(*message, "shares", 2)[5] ^= 1;
}

static void test_wrong_share_fails_recovery(void **)
{
    secure_fixture_t *fixture = create_fixture(3, 2, false);
    fixture->tamper = change_shares;
    assert_true(secure_fixture_run_until(fixture, FEDMQ_STEP_NONE, &err));
    assert_true(isnan(secure_fixture_measure_error(fixture, &err)));
    assert_error_contains(&err, "the masks do not cancel");
    secure_fixture_destroy(fixture);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tolerates_dropouts_at_each_step),
        cmocka_unit_test(test_500_sites_are_within_error_bound),
        cmocka_unit_test(test_more_neighbours_tolerate_dropouts_at_all_steps),
        cmocka_unit_test(test_requests_no_shares_below_threshold),
        cmocka_unit_test(test_fails_with_too_few_shares),
        cmocka_unit_test(test_sparse_graph_has_minimum_safe_degree),
        cmocka_unit_test(test_masked_upload_is_uniform),
        cmocka_unit_test(test_fixed512_sums_exactly),
        cmocka_unit_test(test_never_reveals_both_shares_of_a_peer),
        cmocka_unit_test(test_rejects_list_below_threshold),
        cmocka_unit_test(test_policy_rejects_unconfirmed_survivors),
        cmocka_unit_test(test_policy_requires_confirmation_step),
        cmocka_unit_test(test_policy_requires_matching_peer_signatures),
        cmocka_unit_test(test_rejects_bound_that_would_overflow),
        cmocka_unit_test(test_rejects_sum_at_zero_weight),
        cmocka_unit_test(test_cohort_has_only_survivors),
        cmocka_unit_test(test_wrong_share_fails_recovery),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
