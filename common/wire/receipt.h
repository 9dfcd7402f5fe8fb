/* A receipt: the broker's authenticated record of a value that must never decrease. Clients store
 * the newest ones and return them in each hello, so the broker detects a restore from a backup. */
#pragma once

#include <stdint.h>

enum { FEDMQ_RECEIPT_VERSION = 1, FEDMQ_MAX_RECEIPTS = 64 };

enum { FEDMQ_RECEIPT_ROSTER = 1, FEDMQ_RECEIPT_BUDGET = 2 };

/* Sent and stored as these 64 bytes, little-endian. */
typedef struct {
    uint32_t version, kind;
    uint8_t broker_key_prefix[8];
    uint64_t job_id; /* 0 for the roster */
    /* Among receipts whose preceding fields are equal, a higher `sequence` is newer. */
    union {
        uint64_t sequence; /* the roster's version */
        double rho;        /* positive, so its bits are ordered as its values are */
    };
    double delta;
    uint32_t issued_s;   /* Unix time */
    uint32_t process_id; /* of the broker process that issued it */
    uint8_t mac[16];
} fedmq_receipt_t;

static_assert(sizeof(fedmq_receipt_t) == 64);
