#include "common/invitation.h"
#include "common/socks.h"
#include "tests/fuzz/memory_file.h"

#include <stdlib.h>
#include <string.h>

static void check_address_round_trip(const fedmq_address_t *address)
{
    char *text = fedmq_address_format(address);
    fedmq_address_t reparsed;
    bool ok = fedmq_address_parse_remote(text, &reparsed, &(fedmq_error_t){});
    assert(ok && reparsed.port == address->port && strcmp(reparsed.host, address->host) == 0 &&
           reparsed.scheme == address->scheme && strcmp(reparsed.path, address->path) == 0);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fedmq_kit_t kit;
    fedmq_error_t err;
    if (fedmq_kit_load(write_memory_file(data, bytes), &kit, &err)) {
        assert(fedmq_name_check(kit.name, "name", &err));
        check_address_round_trip(&kit.address);
    }
    char *text = strndup((const char *)data, bytes);
    if (fedmq_address_parse_remote(text, &kit.address, &err))
        check_address_round_trip(&kit.address);
    if (fedmq_invitation_parse(text, &kit, &err)) {
        assert(fedmq_name_check(kit.name, "name", &err));
        check_address_round_trip(&kit.address);
    }
    fedmq_socks_t socks;
    if (fedmq_socks_parse(text, &socks, &err))
        assert(!socks.user[0] == !socks.password[0] && !socks.address.port == !*text);
    if (fedmq_kit_set_jobs(&kit, text, &err))
        fedmq_matches_job_patterns(kit.jobs, "trial-1");
    free(text);
    return 0;
}
