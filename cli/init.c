#include "broker/http/auth.h"
#include "broker/store/store.h"
#include "cli/broker_file.h"
#include "cli/command.h"
#include "common/alloc.h"

#include <stdio.h>
#include <string.h>

#define DEFAULT_ADDRESS "127.0.0.1:7700"
#define SEPARATORS ", \t\r\n"

static bool parse_address(const char *text, fedmq_address_t *address, fedmq_error_t *err)
{
    if (!fedmq_address_parse_remote(text ?: DEFAULT_ADDRESS, address, err))
        return false;
    bool is_wildcard =
        strcmp(address->host, "*") == 0 || !address->host[strspn(address->host, "0.:")];
    return !is_wildcard ||
           fedmq_reject(err,
                        "sites cannot connect to %s; give this machine's host name or IP address, "
                        "and the broker will listen on all interfaces",
                        address->host);
}

/* Splits `list`, which may be nullptr, in place. `sites` needs one entry per byte of `list`. */
static bool parse_sites(char *list, const char **sites, size_t *count, fedmq_error_t *err)
{
    for (const char *name; (name = strsep(&list, SEPARATORS));) {
        if (!*name)
            continue;
        if (!fedmq_name_check(name, "the site's name", err))
            return false;
        sites[(*count)++] = name;
    }
    return true;
}

static bool create_state_directory(const char *directory, const fedmq_address_t *address,
                                   const char *const *sites, size_t count, size_t leaf_count,
                                   fedmq_error_t *err)
{
    if (!fedmq_store_create(directory, address, sites, count, leaf_count, err) ||
        !fedmq_broker_file_create(directory, address, err))
        return false;
    FEDMQ_AUTO_FREE char *token = fedmq_token_load(directory, err);
    if (!token)
        return false;
    FEDMQ_AUTO_FREE char *address_text = fedmq_address_format(address);
    printf("Created %s, for a broker at %s with %zu site%s.\n"
           "  Give each site its own kit:  %s/sites/NAME.kit\n"
           "  Keep the admin kit:          %s/admin.kit\n"
           "  Start the broker:            fedmq broker %s\n",
           directory, address_text, count, count == 1 ? "" : "s", directory, directory, directory);
    if (fedmq_address_is_loopback(address))
        puts("Only this machine can connect to that address. For remote sites, give --address.");
    return true;
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *site_list = fedmq_strdup(fedmq_get_option(arguments, "sites"));
    FEDMQ_AUTO_FREE char *leaf_list = fedmq_strdup(fedmq_get_option(arguments, "leaves"));
    FEDMQ_AUTO_FREE const char **sites = fedmq_alloc(
        (site_list ? strlen(site_list) : 0) + (leaf_list ? strlen(leaf_list) : 0), sizeof *sites);
    size_t count = 0, leaf_count = 0;
    fedmq_address_t address;
    if (!parse_address(fedmq_get_option(arguments, "address"), &address, err) ||
        !parse_sites(site_list, sites, &count, err) ||
        !parse_sites(leaf_list, sites + count, &leaf_count, err))
        return fedmq_fail_option(err, nullptr);
    if (count + leaf_count == 0)
        return fedmq_fail(err, FEDMQ_USAGE,
                          site_list ? "--sites names no site" : "--sites is missing");
    return create_state_directory(arguments->operands[0], &address, sites, count + leaf_count,
                                  leaf_count, err);
}

const fedmq_command_t fedmq_init_command = {
    .name = "init",
    .usage = "DIR --sites a,b,c [--leaves x,y] [--address HOST:PORT|URL]",
    .summary = "Create a broker's state directory, with kits for the sites and the admin",
    .details = "Writes DIR/broker.yaml, DIR/admin.kit and DIR/sites/NAME.kit. A kit contains a\n"
               "secret key. With a loopback address, only this machine can connect to the broker.\n"
               "With an http:// or https:// address, sites connect through the broker's tunnel.\n",
    .example = "fedmq init federation --sites oslo,lima --address broker.example.org:7700",
    .options = {{"sites", "NAMES", .help = "the site names, separated by commas"},
                {"leaves", "NAMES", .help = "leaf brokers, which aggregate their own sites"},
                {"address", "HOST:PORT",
                 .help = "where sites connect (default: " DEFAULT_ADDRESS ")"}},
    .operand_count = {.min = 1, .max = 1},
    .run = run_command,
};
