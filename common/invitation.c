#include "common/invitation.h"

#include "common/alloc.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>

#define PREFIX "fedmq-invite-"
#define VERSION "1"

enum { BASE64 = sodium_base64_VARIANT_URLSAFE_NO_PADDING };

typedef struct {
    uint8_t broker[FEDMQ_KEY_BYTES], secret[FEDMQ_KEY_BYTES];
} keys_t;

bool fedmq_is_invitation(const char *text)
{
    return strncmp(text, PREFIX, strlen(PREFIX)) == 0 && strchr(text, ':');
}

char *fedmq_invitation_format(const fedmq_kit_t *kit)
{
    keys_t keys;
    memcpy(keys.broker, kit->broker_key, sizeof keys.broker);
    memcpy(keys.secret, kit->secret_key, sizeof keys.secret);
    char encoded[sodium_base64_ENCODED_LEN(sizeof keys, BASE64)];
    sodium_bin2base64(encoded, sizeof encoded, (uint8_t *)&keys, sizeof keys, BASE64);
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(&kit->address);
    char *text = fedmq_format(PREFIX VERSION ":%s:%s:%s:%s", kit->name,
                              fedmq_get_role_name(kit->role), encoded, address);
    sodium_memzero(&keys, sizeof keys);
    sodium_memzero(encoded, sizeof encoded);
    return text;
}

static bool decode_keys(const char *text, fedmq_kit_t *kit)
{
    keys_t keys;
    size_t bytes;
    bool is_valid = sodium_base642bin((uint8_t *)&keys, sizeof keys, text, strlen(text), nullptr,
                                      &bytes, nullptr, BASE64) == 0 &&
                    bytes == sizeof keys &&
                    crypto_scalarmult_base(kit->public_key, keys.secret) == 0;
    if (is_valid) {
        memcpy(kit->broker_key, keys.broker, sizeof keys.broker);
        memcpy(kit->secret_key, keys.secret, sizeof keys.secret);
    }
    sodium_memzero(&keys, sizeof keys);
    return is_valid;
}

bool fedmq_invitation_parse(const char *text, fedmq_kit_t *kit, fedmq_error_t *err)
{
    *kit = (fedmq_kit_t){};
    if (!fedmq_is_invitation(text))
        return fedmq_reject(err, "not an invitation, which starts with " PREFIX);
    if (strncmp(text, PREFIX VERSION ":", strlen(PREFIX VERSION ":")) != 0)
        return fedmq_reject(err, "the invitation is from a newer fedmq; upgrade this installation");
    char role[16], keys[128], address[512], trailing;
    bool is_valid =
        sscanf(text, PREFIX VERSION ":%63[^:]:%15[^:]:%127[^:]:%511s %c", kit->name, role, keys,
               address, &trailing) == 4 &&
        fedmq_name_check(kit->name, "name", err) && fedmq_role_parse(role, &kit->role) &&
        fedmq_address_parse_remote(address, &kit->address, err) && decode_keys(keys, kit);
    sodium_memzero(keys, sizeof keys);
    return is_valid || fedmq_reject(err, "the invitation is corrupt; copy its whole line again");
}
