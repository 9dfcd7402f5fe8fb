/* The SOCKS5 proxy that FEDMQ_SOCKS_PROXY names, as [socks5://][USER:PASSWORD@]HOST[:PORT]. */
#pragma once

#include "common/address.h"

typedef struct {
    fedmq_address_t address; /* port 0 if there is no proxy */
    char user[256], password[256];
} fedmq_socks_t;

/* No error quotes `text`, which may contain a password. */
bool fedmq_socks_parse(const char *text, fedmq_socks_t *socks, fedmq_error_t *err);
bool fedmq_socks_from_environment(fedmq_socks_t *socks, fedmq_error_t *err);
