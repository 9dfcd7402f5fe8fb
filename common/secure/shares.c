#include "common/secure/shares.h"

#include "common/alloc.h"

#include <assert.h>
#include <libgfshare.h>
#include <pthread.h>
#include <sodium.h>

static void fill_random(unsigned char *bytes, unsigned count)
{
    randombytes_buf(bytes, count);
}

static void set_random_hook(void)
{
    gfshare_fill_rand = fill_random;
}

/* The hook is the library's only global state. It starts as nullptr, and is called for the
 * coefficients and to wipe every context, a decoder's too. */
static gfshare_ctx *prepare_context(gfshare_ctx *context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_random_hook);
    if (!context)
        fedmq_abort_out_of_memory();
    return context;
}

void fedmq_secret_split(const uint8_t *secret, size_t threshold, fedmq_share_t *shares,
                        size_t count)
{
    assert(threshold >= 1 && threshold <= count && count <= FEDMQ_MAX_SHARES);
    uint8_t points[FEDMQ_MAX_SHARES];
    for (size_t i = 0; i < count; i++)
        points[i] = (uint8_t)(i + 1);
    gfshare_ctx *context = prepare_context(
        gfshare_ctx_init_enc(points, (unsigned)count, (uint8_t)threshold, FEDMQ_SEED_BYTES));
    gfshare_ctx_enc_setsecret(context, (uint8_t *)secret);
    for (size_t i = 0; i < count; i++)
        gfshare_ctx_enc_getshare(context, (uint8_t)i, shares[i].bytes);
    gfshare_ctx_free(context);
}

void fedmq_secret_combine(uint8_t *secret, const uint8_t *points, const fedmq_share_t *shares,
                          size_t count)
{
    assert(count >= 1 && count <= FEDMQ_MAX_SHARES);
    gfshare_ctx *context =
        prepare_context(gfshare_ctx_init_dec((uint8_t *)points, (unsigned)count, FEDMQ_SEED_BYTES));
    for (size_t i = 0; i < count; i++)
        gfshare_ctx_dec_giveshare(context, (uint8_t)i, (uint8_t *)shares[i].bytes);
    gfshare_ctx_dec_extract(context, secret);
    gfshare_ctx_free(context);
}
