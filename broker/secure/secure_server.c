#include "broker/secure/secure_server.h"

#include "broker/secure/graph.h"
#include "common/alloc.h"

#include <assert.h>
#include <sodium.h>

/* One site's state in the current sum. */
typedef struct {
    const char *name;
    bool is_dropped; /* only this and `name` persist between sums */
    bool is_awaited, is_signing, has_shared, is_counted;
    size_t ring_index;
    fedmq_round_keys_t keys;
    uint8_t key_signature[FEDMQ_SIGNATURE_BYTES], confirmation[FEDMQ_SIGNATURE_BYTES];
    uint8_t (*encrypted_shares)[FEDMQ_ENCRYPTED_SHARES_BYTES]; /* by index in the site's group */
    fedmq_fixed512_t *totals;
    /* Shares of the site's seed if it is counted, otherwise of its mask key */
    fedmq_share_t *shares;
    uint8_t *points;
    size_t share_count;
} participant_t;

struct fedmq_secure_server {
    fedmq_secure_server_options_t options;
    const fedmq_sum_parameters_t *parameters;
    fedmq_secure_step_t step;
    uint64_t step_sequence;
    participant_t *sites;
    size_t count, awaited_count, survivor_count;
    participant_t **ring;
    fedmq_graph_t graph;
    bool needs_confirmation;
    size_t incomplete_count; /* secrets that still lack shares */
};

fedmq_secure_server_t *fedmq_secure_server_new(const char *const *names, size_t count,
                                               fedmq_secure_server_options_t options)
{
    auto self = FEDMQ_NEW(fedmq_secure_server_t, options, .count = count);
    self->sites = fedmq_alloc(count, sizeof *self->sites);
    self->ring = fedmq_alloc(count, sizeof(participant_t *));
    for (size_t i = 0; i < count; i++)
        self->sites[i].name = names[i];
    return self;
}

static void clear_sum(fedmq_secure_server_t *self)
{
    for (auto site = self->sites; site < self->sites + self->count; site++) {
        if (site->shares)
            sodium_memzero(site->shares, site->share_count * sizeof *site->shares);
        free(site->encrypted_shares);
        free(site->totals);
        free(site->shares);
        free(site->points);
        *site = (participant_t){.name = site->name, .is_dropped = site->is_dropped};
    }
}

void fedmq_secure_server_destroy(fedmq_secure_server_t **self_p)
{
    fedmq_secure_server_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    clear_sum(self);
    free(self->sites);
    free(self->ring);
    free(self);
}

static void enter_step(fedmq_secure_server_t *self, fedmq_secure_step_t step)
{
    self->step = step;
    self->step_sequence++;
    self->awaited_count = 0;
    for (auto site = self->sites; site < self->sites + self->count; site++) {
        site->is_awaited = step != FEDMQ_STEP_NONE && !site->is_dropped;
        self->awaited_count += site->is_awaited;
    }
}

void fedmq_secure_server_set_quorum(fedmq_secure_server_t *self, size_t quorum)
{
    self->options.quorum = quorum;
}

void fedmq_secure_server_begin(fedmq_secure_server_t *self,
                               const fedmq_sum_parameters_t *parameters)
{
    clear_sum(self);
    self->survivor_count = 0;
    self->parameters = parameters;
    enter_step(self, FEDMQ_STEP_KEYS);
}

fedmq_secure_step_t fedmq_secure_server_get_step(const fedmq_secure_server_t *self)
{
    return self->step;
}

bool fedmq_secure_server_awaits(const fedmq_secure_server_t *self, size_t site_index)
{
    return self->sites[site_index].is_awaited;
}

bool fedmq_secure_server_is_waiting(const fedmq_secure_server_t *self)
{
    return self->awaited_count > 0 &&
           (self->step != FEDMQ_STEP_UNMASK || self->incomplete_count > 0);
}

static void stop_awaiting(fedmq_secure_server_t *self, participant_t *site)
{
    self->awaited_count -= site->is_awaited;
    site->is_awaited = false;
}

void fedmq_secure_server_drop(fedmq_secure_server_t *self, size_t site_index)
{
    self->sites[site_index].is_dropped = true;
    stop_awaiting(self, &self->sites[site_index]);
}

void fedmq_secure_server_mark_counted(fedmq_secure_server_t *self, size_t site_index)
{
    participant_t *site = &self->sites[site_index];
    assert(self->step == FEDMQ_STEP_MASK && site->is_awaited && site->totals);
    site->is_counted = true;
    self->survivor_count++;
    stop_awaiting(self, site);
}

bool fedmq_secure_server_has_counted(const fedmq_secure_server_t *self, size_t site_index)
{
    return self->sites[site_index].is_counted;
}

static participant_t *get_peer(const fedmq_secure_server_t *self, const participant_t *site,
                               size_t group_index)
{
    return self->ring[fedmq_graph_get_neighbour(&self->graph, site->ring_index, group_index)];
}

/* ---- Requests -------------------------------------------------------------------------------- */

static void put_group(const fedmq_secure_server_t *self, const participant_t *site,
                      fedmq_message_builder_t *builder)
{
    if (!fedmq_graph_is_complete(&self->graph)) {
        fedmq_put_uint(builder, "needed", self->graph.share_threshold);
        fedmq_put_uint(builder, "site_count", self->graph.site_count);
    }
    fedmq_put_list(builder, "group");
    for (size_t i = 0; i < self->graph.group_size; i++) {
        const participant_t *peer = get_peer(self, site, i);
        fedmq_put_map(builder, nullptr);
        fedmq_put_bytes(builder, "keys", &peer->keys, sizeof peer->keys);
        fedmq_put_text(builder, "name", peer->name);
        if (site->is_signing && peer->is_signing)
            fedmq_put_bytes(builder, "signature", peer->key_signature, FEDMQ_SIGNATURE_BYTES);
        fedmq_put_end(builder);
    }
    fedmq_put_end(builder);
}

static void put_encrypted_shares(const fedmq_secure_server_t *self, const participant_t *site,
                                 fedmq_message_builder_t *builder)
{
    uint8_t senders[FEDMQ_MAX_SHARES], shares[FEDMQ_MAX_SHARES][FEDMQ_ENCRYPTED_SHARES_BYTES] = {};
    for (size_t i = 0; i < self->graph.group_size; i++) {
        const participant_t *peer = get_peer(self, site, i);
        size_t reverse_index = fedmq_graph_get_reverse_index(&self->graph, site->ring_index, i);
        senders[i] = peer->has_shared;
        if (peer->has_shared)
            memcpy(shares[i], peer->encrypted_shares[reverse_index], sizeof *shares);
    }
    fedmq_put_bytes(builder, "senders", senders, self->graph.group_size);
    fedmq_put_bytes(builder, "boxes", shares, self->graph.group_size * sizeof *shares);
}

static void put_survivors(const fedmq_secure_server_t *self, const participant_t *site,
                          fedmq_message_builder_t *builder)
{
    uint8_t survivors[FEDMQ_MAX_SHARES], signatures[FEDMQ_MAX_SHARES][FEDMQ_SIGNATURE_BYTES];
    for (size_t i = 0; i < self->graph.group_size; i++) {
        const participant_t *peer = get_peer(self, site, i);
        survivors[i] = peer->is_counted;
        memcpy(signatures[i], peer->confirmation, sizeof *signatures);
    }
    fedmq_put_bytes(builder, "survivors", survivors, self->graph.group_size);
    if (!fedmq_graph_is_complete(&self->graph))
        fedmq_put_uint(builder, "site_count", self->survivor_count);
    if (self->step == FEDMQ_STEP_UNMASK && site->is_signing)
        fedmq_put_bytes(builder, "signatures", signatures,
                        self->graph.group_size * sizeof *signatures);
}

void fedmq_secure_server_put_request(const fedmq_secure_server_t *self, size_t site_index,
                                     fedmq_message_builder_t *builder)
{
    const participant_t *site = &self->sites[site_index];
    assert(site->is_awaited);
    fedmq_put_uint(builder, "turn", self->step_sequence);
    fedmq_put_uint(builder, "step", self->step);
    if (self->step == FEDMQ_STEP_KEYS)
        fedmq_put_sum_parameters(builder, self->parameters);
    else if (self->step == FEDMQ_STEP_SHARES)
        put_group(self, site, builder);
    else if (self->step == FEDMQ_STEP_MASK)
        put_encrypted_shares(self, site, builder);
    else
        put_survivors(self, site, builder);
}

/* ---- Responses ------------------------------------------------------------------------------- */

bool fedmq_secure_server_expects_response(const fedmq_secure_server_t *self, size_t site_index,
                                          fedmq_value_t response)
{
    return fedmq_secure_server_awaits(self, site_index) &&
           fedmq_get_uint(response, "turn") == self->step_sequence;
}

/* Copies a required binary to `field`, which is allocated if nullptr. Returns the field. */
static void *read_bytes(void *field, fedmq_value_t response, const char *key, size_t bytes)
{
    const uint8_t *received = fedmq_get_required_bytes(response, key, bytes);
    return received ? memcpy(field ?: fedmq_alloc(bytes, 1), received, bytes) : field;
}

static void read_keys(participant_t *site, fedmq_value_t response)
{
    read_bytes(&site->keys, response, "keys", sizeof site->keys);
    site->is_signing = fedmq_has_field(response, "signature");
    if (site->is_signing)
        read_bytes(site->key_signature, response, "signature", FEDMQ_SIGNATURE_BYTES);
}

static void read_shares(fedmq_secure_server_t *self, const participant_t *site,
                        fedmq_value_t response)
{
    size_t group_size = self->graph.group_size, threshold = self->graph.share_threshold;
    const fedmq_share_t *shares = (const fedmq_share_t *)fedmq_get_required_bytes(
        response, "shares", group_size * sizeof *shares);
    for (size_t i = 0; shares && i < group_size; i++) {
        participant_t *owner = get_peer(self, site, i);
        if (!owner->has_shared || owner->share_count == threshold)
            continue;
        size_t reverse_index = fedmq_graph_get_reverse_index(&self->graph, site->ring_index, i);
        owner->points[owner->share_count] = (uint8_t)(reverse_index + 1);
        owner->shares[owner->share_count++] = shares[i];
        self->incomplete_count -= owner->share_count == threshold;
    }
}

bool fedmq_secure_server_receive_response(fedmq_secure_server_t *self, size_t site_index,
                                          fedmq_value_t response, fedmq_error_t *err)
{
    participant_t *site = &self->sites[site_index];
    assert(site->is_awaited);
    if (self->step == FEDMQ_STEP_KEYS)
        read_keys(site, response);
    else if (self->step == FEDMQ_STEP_SHARES)
        site->encrypted_shares = read_bytes(site->encrypted_shares, response, "boxes",
                                            self->graph.group_size * FEDMQ_ENCRYPTED_SHARES_BYTES);
    else if (self->step == FEDMQ_STEP_MASK) /* repeated when an upload resumes */
        site->totals =
            read_bytes(site->totals, response, "totals",
                       fedmq_sum_parameters_count_totals(self->parameters) * sizeof *site->totals);
    else if (self->step == FEDMQ_STEP_UNMASK)
        read_shares(self, site, response);
    else if (site->is_signing)
        read_bytes(site->confirmation, response, "signature", FEDMQ_SIGNATURE_BYTES);
    if (!fedmq_message_check(response.message, err))
        return false;
    site->has_shared |= self->step == FEDMQ_STEP_SHARES;
    if (self->step != FEDMQ_STEP_MASK)
        stop_awaiting(self, site);
    return true;
}

/* ---- Step transitions ------------------------------------------------------------------------ */

static bool check_site_count(const fedmq_secure_server_t *self, fedmq_error_t *err)
{
    size_t remaining_count = 0;
    for (size_t i = 0; i < self->count; i++)
        remaining_count += !self->sites[i].is_dropped;
    if (remaining_count < self->options.threshold && self->step != FEDMQ_STEP_UNMASK)
        return fedmq_fail(err, FEDMQ_JOB_FAILED,
                          "the sites left (%zu) are fewer than the threshold (%zu)",
                          remaining_count, self->options.threshold);
    size_t summed_count = self->step < FEDMQ_STEP_MASK ? remaining_count : self->survivor_count;
    return summed_count >= self->options.quorum ||
           fedmq_fail(err, FEDMQ_JOB_FAILED, "the sites left (%zu) are fewer than the quorum (%zu)",
                      summed_count, self->options.quorum);
}

/* A site that requires secure aggregation accepts only the complete graph, so that is used if the
 * number of shares allows. */
static void build_ring(fedmq_secure_server_t *self)
{
    size_t count = 0;
    self->needs_confirmation = false;
    for (auto site = self->sites; site < self->sites + self->count; site++) {
        if (site->is_dropped)
            continue;
        size_t ring_index = randombytes_uniform((uint32_t)count + 1);
        self->ring[count++] = self->ring[ring_index];
        self->ring[ring_index] = site;
        self->needs_confirmation |= site->is_signing;
    }
    for (size_t ring_index = 0; ring_index < count; ring_index++)
        self->ring[ring_index]->ring_index = ring_index;
    bool is_complete = self->needs_confirmation && count <= FEDMQ_MAX_SHARES;
    self->graph = fedmq_graph_plan(count, self->options.threshold,
                                   is_complete ? count : self->options.neighbours);
    assert(self->graph.group_size <= FEDMQ_MAX_SHARES);
}

/* Two long gaps would split the ring into components, whose sums could be unmasked separately. */
static bool is_connected(const fedmq_secure_server_t *self)
{
    size_t count = self->graph.site_count, radius = self->graph.group_size / 2, gap_count = 0;
    for (size_t ring_index = 0; ring_index < count; ring_index++) {
        size_t distance = 1;
        while (distance <= radius && !self->ring[(ring_index + distance) % count]->is_counted)
            distance++;
        gap_count += self->ring[ring_index]->is_counted && distance > radius;
    }
    return gap_count < 2 || fedmq_graph_is_complete(&self->graph);
}

/* No share is requested unless all secrets can be recovered. */
static bool prepare_unmasking(fedmq_secure_server_t *self, fedmq_error_t *err)
{
    bool is_recoverable = is_connected(self);
    self->incomplete_count = 0;
    for (size_t index = 0; is_recoverable && index < self->graph.site_count; index++) {
        participant_t *owner = self->ring[index];
        if (!owner->has_shared)
            continue;
        size_t holder_count = 0;
        for (size_t i = 0; i < self->graph.group_size; i++)
            holder_count += !get_peer(self, owner, i)->is_dropped;
        is_recoverable = holder_count >= self->graph.share_threshold;
        owner->shares = fedmq_alloc(self->graph.share_threshold, sizeof *owner->shares);
        owner->points = fedmq_alloc(self->graph.share_threshold, 1);
        self->incomplete_count++;
    }
    return is_recoverable ||
           fedmq_fail(err, FEDMQ_JOB_FAILED,
                      "too many neighbours of one site have dropped out; raise \"neighbours\"");
}

bool fedmq_secure_server_advance(fedmq_secure_server_t *self, fedmq_error_t *err)
{
    assert(self->step != FEDMQ_STEP_NONE && !fedmq_secure_server_is_waiting(self));
    fedmq_secure_step_t next = self->step == FEDMQ_STEP_UNMASK ? FEDMQ_STEP_NONE : self->step + 1;
    if (next == FEDMQ_STEP_CONFIRM && !self->needs_confirmation)
        next++;
    bool ok = check_site_count(self, err);
    if (ok && next == FEDMQ_STEP_SHARES)
        build_ring(self);
    else if (ok && next == FEDMQ_STEP_UNMASK)
        ok = prepare_unmasking(self, err);
    else if (ok && next == FEDMQ_STEP_NONE && self->incomplete_count > 0)
        ok = fedmq_fail(err, FEDMQ_JOB_FAILED,
                        "fewer sites than the threshold (%zu) gave their shares",
                        self->graph.share_threshold);
    enter_step(self, ok ? next : FEDMQ_STEP_NONE);
    return ok;
}

/* ---- Unmasking ------------------------------------------------------------------------------- */

/* For a dropped site, adds the masks that it would have sent, which cancel its peers' masks. */
static bool recover_masks(const fedmq_secure_server_t *self, const participant_t *site,
                          fedmq_masks_t *masks)
{
    fedmq_key_pair_t pair;
    fedmq_secret_combine(pair.secret_key, site->points, site->shares, site->share_count);
    bool ok = true;
    if (site->is_counted) {
        fedmq_masks_add(masks, pair.secret_key, true);
    } else {
        memcpy(pair.public_key, site->keys.for_masks, sizeof pair.public_key);
        for (size_t i = 0; ok && i < self->graph.group_size; i++) {
            const participant_t *peer = get_peer(self, site, i);
            ok = !peer->is_counted || fedmq_masks_add_pair(masks, &pair, peer->keys.for_masks);
        }
    }
    sodium_memzero(&pair, sizeof pair);
    return ok;
}

bool fedmq_secure_server_recover_secrets(const fedmq_secure_server_t *self, double *totals,
                                         fedmq_masks_t *masks, fedmq_error_t *err)
{
    size_t total_count = fedmq_sum_parameters_count_totals(self->parameters);
    FEDMQ_AUTO_FREE fedmq_fixed512_t *sums = fedmq_alloc(total_count, sizeof *sums);
    *masks = (fedmq_masks_t){.is_aegis = self->parameters->is_aegis};
    bool ok = true;
    for (size_t ring_index = 0; ok && ring_index < self->graph.site_count; ring_index++) {
        const participant_t *site = self->ring[ring_index];
        ok = !site->has_shared || recover_masks(self, site, masks);
        for (size_t i = 0; site->is_counted && i < total_count; i++)
            sodium_add(sums[i].bytes, site->totals[i].bytes, sizeof *sums);
    }
    fedmq_masks_apply_fixed512(masks, sums, total_count);
    for (size_t i = 0; i < total_count; i++)
        totals[i] = fedmq_fixed512_to_double(sums[i]);
    return (ok && totals[FEDMQ_TOTAL_SITES] == (double)self->survivor_count) ||
           fedmq_fail(err, FEDMQ_JOB_FAILED,
                      "the masks do not cancel: a site has sent a wrong key, share or mask");
}
