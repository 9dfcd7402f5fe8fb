/* The steps are those of Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving
 * Machine Learning". A site with a policy adds their defences against an active adversary. */
#include "worker/secure/secure_client.h"

#include "common/alloc.h"

#include <sodium.h>
#include <stdio.h>

#define DENY(err, ...) fedmq_fail(err, FEDMQ_DENIED, __VA_ARGS__)

/* Each key encrypts only one message, so the nonce is constant. */
static const uint8_t SHARE_NONCE[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];

typedef struct {
    fedmq_share_t mask_key, self_seed;
} peer_shares_t;

/* A member of the group, which includes this site. */
typedef struct {
    fedmq_name_t name;
    fedmq_round_keys_t keys;
    uint8_t signer[FEDMQ_KEY_BYTES];
    uint8_t decryption_key[FEDMQ_SEED_BYTES];
    peer_shares_t shares; /* received from this peer */
} peer_t;

/* The state of one sum. */
typedef struct {
    bool is_sizing;
    fedmq_word_layout_t word_layout; /* only in a sum of updates */
    uint64_t cohort_id;
    size_t sparse_site_count; /* as the broker states it; 0 in a complete graph */
    fedmq_fixed512_t *totals;
    size_t total_count;
    fedmq_digest_t parameters, group; /* digests; `group` includes `parameters` */

    fedmq_key_pair_t share_keys, mask_keys;
    uint8_t self_seed[FEDMQ_SEED_BYTES];
    fedmq_masks_t masks;

    peer_t *peers;
    uint8_t (*ciphertexts)[FEDMQ_ENCRYPTED_SHARES_BYTES];
    size_t group_size, own_index, threshold;
    uint8_t senders[FEDMQ_MAX_SHARES], survivors[FEDMQ_MAX_SHARES];
} sum_t;

struct fedmq_secure_client {
    const fedmq_input_t *input;
    const fedmq_secure_policy_t *policy;
    uint64_t turn;
    fedmq_secure_step_t step;
    bool has_failed;
    sum_t sum;
};

fedmq_secure_client_t *fedmq_secure_client_new(const fedmq_input_t *input,
                                               const fedmq_secure_policy_t *policy)
{
    return FEDMQ_NEW(fedmq_secure_client_t, .input = input, .policy = policy);
}

static void clear_sum(sum_t *sum)
{
    if (sum->peers)
        sodium_memzero(sum->peers, sum->group_size * sizeof *sum->peers);
    free(sum->peers);
    free(sum->ciphertexts);
    free(sum->totals);
    fedmq_clear_word_layout(&sum->word_layout);
    fedmq_masks_clear(&sum->masks);
    sodium_memzero(sum, sizeof *sum);
}

void fedmq_secure_client_destroy(fedmq_secure_client_t **self_p)
{
    if (*self_p)
        clear_sum(&(*self_p)->sum);
    free(FEDMQ_TAKE(self_p));
}

/* ---- Signatures ------------------------------------------------------------------------------ */

static fedmq_digest_t hash_parameters(const fedmq_input_t *input,
                                      const fedmq_sum_parameters_t *parameters)
{
    uint64_t numbers[] = {parameters->is_sizing, parameters->is_aegis, parameters->is_double_width,
                          parameters->site_count, parameters->cohort_id};
    fedmq_digest_t digest = fedmq_digest_add(input->task, numbers, sizeof numbers);
    digest = fedmq_digest_add(digest, parameters->bounds,
                              fedmq_sum_parameters_count_bounds(parameters) *
                                  sizeof *parameters->bounds);
    for (size_t i = 0; i < parameters->metric_count; i++)
        digest = fedmq_digest_add_text(digest, parameters->metrics[i]);
    return digest;
}

/* A peer with another model or other parameters could be made to add nothing to the sum, which
 * would expose this site's update. So the signature of the keys covers both. */
static fedmq_digest_t hash_keys(const fedmq_secure_client_t *self, const char *name,
                                const fedmq_round_keys_t *keys)
{
    fedmq_digest_t digest = fedmq_digest_add_text(self->sum.parameters, "keys");
    digest = fedmq_digest_add(digest, &self->input->model, sizeof digest);
    return fedmq_digest_add(fedmq_digest_add_text(digest, name), keys, sizeof *keys);
}

static fedmq_digest_t hash_survivors(const fedmq_secure_client_t *self)
{
    fedmq_digest_t digest = fedmq_digest_add_text(self->sum.group, "survivors");
    digest = fedmq_digest_add(digest, &self->input->model, sizeof digest);
    return fedmq_digest_add(digest, self->sum.survivors, self->sum.group_size);
}

static void put_signature(const fedmq_secure_client_t *self, fedmq_digest_t digest,
                          fedmq_message_builder_t *builder)
{
    uint8_t signature[FEDMQ_SIGNATURE_BYTES];
    crypto_sign_detached(signature, nullptr, digest.bytes, sizeof digest,
                         self->policy->signing_key);
    fedmq_put_bytes(builder, "signature", signature, sizeof signature);
}

static bool verify_signature(const peer_t *peer, fedmq_digest_t digest, const uint8_t *signature)
{
    return crypto_sign_verify_detached(signature, digest.bytes, sizeof digest, peer->signer) == 0;
}

/* ---- Keys ------------------------------------------------------------------------------------ */

static bool on_keys_request(fedmq_secure_client_t *self, fedmq_value_t request, fedmq_error_t *err)
{
    sum_t *sum = &self->sum;
    fedmq_sum_parameters_t parameters;
    size_t tensor_count = self->input->values ? self->input->base->layout->count : 0;
    if (!fedmq_get_sum_parameters(request, tensor_count, &parameters, err))
        return false;
    if (parameters.is_sizing &&
        (sum->is_sizing || !fedmq_secure_options_needs_sizing(self->input->secure_options)))
        return DENY(err, "the task does not need the requested sizing sum");
    clear_sum(sum);
    sum->is_sizing = parameters.is_sizing;
    sum->masks.is_aegis = parameters.is_aegis;
    sum->cohort_id = parameters.cohort_id;
    if (!parameters.is_sizing && self->input->values)
        sum->word_layout = fedmq_create_word_layout(self->input->base->layout, &parameters);
    sum->parameters = hash_parameters(self->input, &parameters);
    sum->total_count = fedmq_sum_parameters_count_totals(&parameters);
    sum->totals = fedmq_alloc(sum->total_count, sizeof *sum->totals);
    crypto_kx_keypair(sum->share_keys.public_key, sum->share_keys.secret_key);
    crypto_kx_keypair(sum->mask_keys.public_key, sum->mask_keys.secret_key);
    randombytes_buf(sum->self_seed, sizeof sum->self_seed);
    return fedmq_input_compute_totals(self->input, &parameters, sum->totals, err);
}

static fedmq_round_keys_t get_public_keys(const sum_t *sum)
{
    fedmq_round_keys_t keys;
    memcpy(keys.for_shares, sum->share_keys.public_key, sizeof keys.for_shares);
    memcpy(keys.for_masks, sum->mask_keys.public_key, sizeof keys.for_masks);
    return keys;
}

/* ---- Shares ---------------------------------------------------------------------------------- */

static bool check_group_size(const fedmq_secure_client_t *self, size_t group_size, bool is_sparse,
                             fedmq_error_t *err)
{
    size_t threshold = self->sum.threshold;
    if (threshold < 2 || threshold > group_size || group_size > FEDMQ_MAX_SHARES)
        return DENY(err, "group size %zu is invalid for threshold %zu", group_size, threshold);
    if (self->policy && is_sparse)
        return DENY(err, "the site's policy allows at most 255 sites");
    return !self->policy || 3 * threshold > 2 * group_size ||
           DENY(err,
                "the site requires a threshold above two thirds of the group: %zu sites need %zu, "
                "and the job has %zu",
                group_size, 2 * group_size / 3 + 1, threshold);
}

static bool check_signer(const fedmq_secure_client_t *self, peer_t *peer, fedmq_value_t item,
                         fedmq_error_t *err)
{
    const char *name = peer->name;
    if (!fedmq_secure_policy_find(self->policy, name, peer->signer))
        return DENY(err, "%.63s is not on its roster", name);
    const uint8_t *signature =
        fedmq_has_field(item, "signature")
            ? fedmq_get_required_bytes(item, "signature", FEDMQ_SIGNATURE_BYTES)
            : nullptr;
    return (signature && verify_signature(peer, hash_keys(self, name, &peer->keys), signature)) ||
           DENY(err,
                "the keys of %.63s are not signed, for this task and model, by the key on its "
                "roster",
                name);
}

static bool have_equal_key(const fedmq_secure_client_t *self, const peer_t *a, const peer_t *b)
{
    return memcmp(a->keys.for_shares, b->keys.for_shares, FEDMQ_SEED_BYTES) == 0 ||
           memcmp(a->keys.for_masks, b->keys.for_masks, FEDMQ_SEED_BYTES) == 0 ||
           (self->policy && memcmp(a->signer, b->signer, sizeof a->signer) == 0);
}

static bool read_peer(fedmq_secure_client_t *self, size_t index, fedmq_value_t item,
                      fedmq_error_t *err)
{
    peer_t *peers = self->sum.peers, *peer = &peers[index];
    const uint8_t *keys = fedmq_get_required_bytes(item, "keys", sizeof peer->keys);
    if (!keys)
        return fedmq_message_check(item.message, err);
    memcpy(&peer->keys, keys, sizeof peer->keys);
    snprintf(peer->name, sizeof peer->name, "%s", fedmq_get_required_text(item, "name"));
    if (self->policy && !check_signer(self, peer, item, err))
        return false;
    for (const peer_t *other = peers; other < peer; other++)
        if (have_equal_key(self, peer, other))
            return DENY(err, "the group has a duplicate site");
    return true;
}

static bool encrypt_shares(sum_t *sum, fedmq_error_t *err)
{
    fedmq_share_t key_shares[FEDMQ_MAX_SHARES], seed_shares[FEDMQ_MAX_SHARES];
    fedmq_secret_split(sum->mask_keys.secret_key, sum->threshold, key_shares, sum->group_size);
    fedmq_secret_split(sum->self_seed, sum->threshold, seed_shares, sum->group_size);
    sum->peers[sum->own_index].shares =
        (peer_shares_t){key_shares[sum->own_index], seed_shares[sum->own_index]};
    sum->ciphertexts = fedmq_alloc(sum->group_size, sizeof *sum->ciphertexts);
    fedmq_shared_keys_t shared_keys;
    peer_shares_t plaintext;
    bool ok = true;
    for (size_t i = 0; i < sum->group_size; i++) {
        peer_t *peer = &sum->peers[i];
        if (i == sum->own_index)
            continue;
        ok = fedmq_derive_shared_keys(&shared_keys, &sum->share_keys, peer->keys.for_shares);
        if (!ok)
            break;
        plaintext = (peer_shares_t){key_shares[i], seed_shares[i]};
        memcpy(peer->decryption_key, shared_keys.from_peer, sizeof peer->decryption_key);
        crypto_aead_chacha20poly1305_ietf_encrypt(
            sum->ciphertexts[i], nullptr, (const uint8_t *)&plaintext, sizeof plaintext,
            sum->group.bytes, sizeof sum->group, nullptr, SHARE_NONCE, shared_keys.to_peer);
    }
    sodium_memzero(&shared_keys, sizeof shared_keys);
    sodium_memzero(&plaintext, sizeof plaintext);
    sodium_memzero(key_shares, sizeof key_shares);
    sodium_memzero(seed_shares, sizeof seed_shares);
    return ok || DENY(err, "a peer's key is invalid");
}

/* The group's digest is the associated data, so sites that received different groups never mask
 * with each other. In a sparse graph each site has its own group. */
static bool on_shares_request(fedmq_secure_client_t *self, fedmq_value_t request,
                              fedmq_error_t *err)
{
    sum_t *sum = &self->sum;
    fedmq_value_t group = fedmq_get_field(request, "group");
    size_t group_size = fedmq_as_count(group), sparse_threshold = fedmq_get_uint(request, "needed");
    sum->threshold = sparse_threshold ? sparse_threshold : self->input->secure_options->threshold;
    if (!check_group_size(self, group_size, sparse_threshold > 0, err))
        return false;
    sum->peers = fedmq_alloc(group_size, sizeof *sum->peers);
    sum->group_size = sum->own_index = group_size;
    sum->sparse_site_count = sparse_threshold ? fedmq_get_uint(request, "site_count") : 0;
    sum->group = fedmq_digest_add_text(sum->parameters, "group");
    fedmq_round_keys_t public_keys = get_public_keys(sum);
    for (size_t i = 0; i < group_size; i++) {
        if (!read_peer(self, i, fedmq_get_item(group, i), err))
            return false;
        const fedmq_round_keys_t *keys = &sum->peers[i].keys;
        if (memcmp(keys, &public_keys, sizeof public_keys) == 0)
            sum->own_index = i;
        if (!sparse_threshold)
            sum->group = fedmq_digest_add(sum->group, keys, sizeof *keys);
    }
    return sum->own_index < group_size ? encrypt_shares(sum, err)
                                       : DENY(err, "the site is not in its own group");
}

/* ---- Masks ----------------------------------------------------------------------------------- */

/* Reads a subset of the group, which must include this site and reach the threshold. */
static bool read_subset(const sum_t *sum, fedmq_value_t request, const char *key, uint8_t *flags,
                        fedmq_error_t *err)
{
    const uint8_t *input = fedmq_get_required_bytes(request, key, sum->group_size);
    if (!input)
        return fedmq_message_check(request.message, err);
    size_t count = 0;
    for (size_t i = 0; i < sum->group_size; i++) {
        flags[i] = input[i] != 0;
        count += flags[i];
    }
    if (!flags[sum->own_index])
        return DENY(err, "the site is not among the %s", key);
    return count >= sum->threshold ||
           DENY(err, "the %s (%zu) are fewer than the threshold (%zu)", key, count, sum->threshold);
}

static bool on_mask_request(sum_t *sum, fedmq_value_t request, fedmq_error_t *err)
{
    const uint8_t *ciphertexts =
        fedmq_get_required_bytes(request, "boxes", sum->group_size * FEDMQ_ENCRYPTED_SHARES_BYTES);
    if (!fedmq_message_check(request.message, err) ||
        !read_subset(sum, request, "senders", sum->senders, err))
        return false;
    fedmq_masks_add(&sum->masks, sum->self_seed, false);
    for (size_t i = 0; i < sum->group_size; i++) {
        peer_t *peer = &sum->peers[i];
        if (i == sum->own_index || !sum->senders[i])
            continue;
        if (crypto_aead_chacha20poly1305_ietf_decrypt(
                (uint8_t *)&peer->shares, nullptr, nullptr,
                ciphertexts + i * FEDMQ_ENCRYPTED_SHARES_BYTES, FEDMQ_ENCRYPTED_SHARES_BYTES,
                sum->group.bytes, sizeof sum->group, SHARE_NONCE, peer->decryption_key) != 0)
            return DENY(err, "a peer's shares are corrupt, or for another task or group");
        if (!fedmq_masks_add_pair(&sum->masks, &sum->mask_keys, peer->keys.for_masks))
            return DENY(err, "a peer's key is invalid");
    }
    fedmq_masks_apply_fixed512(&sum->masks, sum->totals, sum->total_count);
    return true;
}

bool fedmq_secure_client_has_values(const fedmq_secure_client_t *self, size_t *bytes)
{
    if (self->step != FEDMQ_STEP_MASK || self->sum.is_sizing || !self->input->values)
        return false;
    *bytes = fedmq_get_word_count(&self->sum.word_layout) * sizeof(uint32_t);
    return true;
}

void fedmq_secure_client_fill(const fedmq_secure_client_t *self, size_t offset, uint8_t *values,
                              size_t bytes)
{
    uint32_t *words = (uint32_t *)values;
    size_t first = offset / sizeof *words, count = bytes / sizeof *words;
    for (size_t i = 0; i < count; i += FEDMQ_MASK_TILE_WORDS) {
        size_t length = FEDMQ_MIN(count - i, (size_t)FEDMQ_MASK_TILE_WORDS);
        fedmq_input_encode(self->input, &self->sum.word_layout, first + i, words + i, length);
        fedmq_masks_apply(&self->sum.masks, first + i, words + i, length);
    }
}

/* ---- Unmasking ------------------------------------------------------------------------------- */

static bool read_survivors(sum_t *sum, fedmq_value_t request, fedmq_error_t *err)
{
    if (!read_subset(sum, request, "survivors", sum->survivors, err))
        return false;
    if (sum->sparse_site_count > 0)
        sum->sparse_site_count = fedmq_get_uint(request, "site_count");
    for (size_t i = 0; i < sum->group_size; i++)
        if (sum->survivors[i] && !sum->senders[i])
            return DENY(err, "one of the survivors has sent no shares");
    return true;
}

/* No two lists can each have the signatures of more than two thirds. */
static bool check_confirmations(const fedmq_secure_client_t *self, fedmq_value_t request,
                                fedmq_error_t *err)
{
    const sum_t *sum = &self->sum;
    const uint8_t *signatures =
        fedmq_get_required_bytes(request, "signatures", sum->group_size * FEDMQ_SIGNATURE_BYTES);
    fedmq_digest_t digest = hash_survivors(self);
    size_t count = 0;
    for (size_t i = 0; signatures && i < sum->group_size && count < sum->threshold; i++)
        count += sum->survivors[i] &&
                 verify_signature(&sum->peers[i], digest, signatures + i * FEDMQ_SIGNATURE_BYTES);
    return count == sum->threshold ||
           DENY(err, "fewer sites than the threshold have signed its list of survivors");
}

/* One share for each peer: with both shares, the broker could remove that peer's masks. */
static void put_shares(const sum_t *sum, fedmq_message_builder_t *builder)
{
    fedmq_share_t shares[FEDMQ_MAX_SHARES];
    for (size_t i = 0; i < sum->group_size; i++) {
        const peer_shares_t *stored = &sum->peers[i].shares;
        shares[i] = sum->survivors[i] ? stored->self_seed : stored->mask_key;
    }
    fedmq_put_bytes(builder, "shares", shares, sum->group_size * sizeof *shares);
}

bool fedmq_secure_client_is_unmasking(const fedmq_secure_client_t *self)
{
    return self->step == FEDMQ_STEP_UNMASK && !self->sum.is_sizing && self->input->values;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(left, right);
}

bool fedmq_secure_client_get_cohort(const fedmq_secure_client_t *self, fedmq_cohort_t *cohort)
{
    const sum_t *sum = &self->sum;
    if (self->step < FEDMQ_STEP_SHARES || sum->is_sizing || !self->input->values)
        return false;
    const uint8_t *flags = self->step == FEDMQ_STEP_MASK ? sum->senders : sum->survivors;
    *cohort = (fedmq_cohort_t){.id = sum->cohort_id};
    for (size_t i = 0; i < sum->group_size; i++)
        if (self->step == FEDMQ_STEP_SHARES || flags[i])
            memcpy(cohort->names[cohort->name_count++], sum->peers[i].name, sizeof(fedmq_name_t));
    qsort(cohort->names, cohort->name_count, sizeof *cohort->names, compare_names);
    cohort->site_count = FEDMQ_MAX(cohort->name_count, sum->sparse_site_count);
    return true;
}

/* ---- The order of the steps ------------------------------------------------------------------ */

static bool is_next_step(const fedmq_secure_client_t *self, fedmq_secure_step_t step)
{
    if (step == FEDMQ_STEP_KEYS)
        return self->step == FEDMQ_STEP_NONE || self->sum.is_sizing ||
               fedmq_secure_client_is_unmasking(self);
    return step == self->step + 1 ||
           (step == FEDMQ_STEP_UNMASK && self->step == FEDMQ_STEP_MASK && !self->policy);
}

static bool run_step(fedmq_secure_client_t *self, fedmq_secure_step_t step, fedmq_value_t request,
                     fedmq_error_t *err)
{
    if (!is_next_step(self, step))
        return DENY(err, "a step was requested out of order");
    if (step == FEDMQ_STEP_KEYS)
        return on_keys_request(self, request, err);
    if (step == FEDMQ_STEP_SHARES)
        return on_shares_request(self, request, err);
    if (step == FEDMQ_STEP_MASK)
        return on_mask_request(&self->sum, request, err);
    if (self->step == FEDMQ_STEP_MASK) /* the list is read once */
        return read_survivors(&self->sum, request, err);
    return !self->policy || check_confirmations(self, request, err);
}

bool fedmq_secure_client_receive_request(fedmq_secure_client_t *self, fedmq_value_t request,
                                         fedmq_error_t *err)
{
    uint64_t turn = fedmq_get_uint(request, "turn");
    fedmq_secure_step_t step = fedmq_get_choice(request, "step", FEDMQ_STEP_UNMASK);
    if (self->has_failed)
        return DENY(err, "the site has left this sum");
    if (turn == self->turn && self->step != FEDMQ_STEP_NONE)
        return true;
    self->has_failed =
        !run_step(self, step, request, err) || !fedmq_message_check(request.message, err);
    self->turn = turn;
    self->step = self->has_failed ? FEDMQ_STEP_NONE : step;
    return !self->has_failed;
}

void fedmq_secure_client_put_response(const fedmq_secure_client_t *self,
                                      fedmq_message_builder_t *builder)
{
    const sum_t *sum = &self->sum;
    fedmq_round_keys_t keys = get_public_keys(sum);
    fedmq_put_uint(builder, "turn", self->turn);
    if (self->step == FEDMQ_STEP_KEYS) {
        fedmq_put_bytes(builder, "keys", &keys, sizeof keys);
        if (self->policy)
            put_signature(self, hash_keys(self, self->policy->name, &keys), builder);
    } else if (self->step == FEDMQ_STEP_SHARES) {
        fedmq_put_bytes(builder, "boxes", sum->ciphertexts,
                        sum->group_size * sizeof *sum->ciphertexts);
    } else if (self->step == FEDMQ_STEP_MASK) {
        fedmq_put_bytes(builder, "totals", sum->totals, sum->total_count * sizeof *sum->totals);
    } else if (self->step == FEDMQ_STEP_UNMASK) {
        put_shares(sum, builder);
    } else if (self->step == FEDMQ_STEP_CONFIRM && self->policy) {
        put_signature(self, hash_survivors(self), builder);
    }
}
