// SPDX-License-Identifier: MIT
/*
 * The account of pins and faults. A site keeps its stack packed until it has to be shown, since
 * reading a large library's symbols takes seconds.
 */
#include "watch.h"

void watch_init(struct watch *watch, FILE *out)
{
	*watch = (struct watch){ out, or_exit(json_object()), or_exit(json_object()),
				 or_exit(json_object()), or_exit(json_object()) };
}

void watch_release(struct watch *watch)
{
	json_decref(watch->sites);
	json_decref(watch->faults);
	json_decref(watch->uncertain);
	json_decref(watch->warnings);
	symbols_release();
}

static void add_integer(json_t *object, const char *key, json_int_t change)
{
	json_integer_set(json_object_get(object, key), get_integer(object, key) + change);
}

/* Returns a key for an object, to be freed: @prefix, and the message's call and stack. */
static char *make_key(const char *prefix, const struct watch_message *message, size_t length)
{
	char *key = NULL;
	size_t size;
	FILE *to = or_exit(open_memstream(&key, &size));

	fprintf(to, "%s %s ", prefix, message->call);
	for (size_t i = 0; i < length; i++)
		fputc(message->text[i] ?: '\n', to);
	fclose(to);
	return or_exit(key);
}

static json_t *insert(json_t *object, const char *key, json_t *value)
{
	if (json_object_set_new_nocheck(object, key, value))
		exit(out_of_memory());
	return value;
}

static json_t *address_json(uint64_t addr)
{
	return json_sprintf("%#" PRIx64, addr);
}

static void add_pin(struct watch *watch, struct watched_process *process, const char *number,
		    const struct watch_message *message, size_t length)
{
	char *key = make_key("", message, length);
	json_t *site = json_object_get(watch->sites, key);

	if (!site)
		site = insert(watch->sites, key,
			      json_pack("{s:o, s:o, s:i, s:i}", "call", escaped_json(message->call),
					"packed", json_stringn_nocheck(message->text, length),
					"count", 0, "bytes", 0));
	free(key);
	add_integer(site, "count", 1);
	add_integer(site, "bytes", message->size);

	if (!process->pins) {
		process->pins = or_exit(json_object());
		watch->processes++;
	}
	insert(process->pins, number,
	       json_pack("{s:O, s:o, s:I, s:I}", "site", site, "address",
			 address_json(message->addr), "bytes", (json_int_t)message->size, "pinned",
			 (json_int_t)message->size));
	watch->pins++;
	watch->pinned += message->size;
	if (watch->pinned > watch->peak)
		watch->peak = watch->pinned;
}

static void drop_pin(struct watch *watch, json_t *pin)
{
	watch->pinned -= get_integer(pin, "pinned");
	json_integer_set(json_object_get(pin, "pinned"), 0);
}

json_t *site_stack(json_t *site)
{
	json_t *packed = json_object_get(site, "packed");

	return symbolize(json_string_value(packed), json_string_length(packed));
}

static json_t *new_fault(const struct watched_process *process, json_t *pin,
			 const struct watch_message *message, size_t length)
{
	static const char *const causes[] = { [WATCH_VALID] = "unknown",
					      [WATCH_UNKNOWN] = "unknown",
					      [WATCH_UNMAPPED] = "unmapped",
					      [WATCH_REPLACED] = "replaced" };
	json_t *site = json_object_get(pin, "site");

	return json_pack("{s:s, s:s, s:b, s:i, s:i, s:o, s:o, s:I, s:o, s:o}", "kind",
			 message->event == WATCH_USED ? "use" : "registration", "cause",
			 causes[message->cause % ARRAY_SIZE(causes)], "repaired", message->repaired,
			 "pid", process->pid, "count", 0, "call", escaped_json(message->call),
			 "address", address_json(message->addr), "bytes", (json_int_t)message->size,
			 "stack", symbolize(message->text, length), "pin",
			 pin ? json_pack("{s:O, s:O, s:O, s:o}", "call",
					 json_object_get(site, "call"), "address",
					 json_object_get(pin, "address"), "bytes",
					 json_object_get(pin, "bytes"), "stack", site_stack(site)) :
			       json_null());
}

/* Only the first of a kind is printed. */
static void add_fault(struct watch *watch, const struct watched_process *process, json_t *pin,
		      const struct watch_message *message, size_t length)
{
	json_t *all = message->cause == WATCH_UNKNOWN ? watch->uncertain : watch->faults, *fault;
	char prefix[64], *key;

	snprintf(prefix, sizeof(prefix), "%u %u %p", message->cause, message->repaired,
		 (void *)json_object_get(pin, "site"));
	key = make_key(prefix, message, length);
	fault = json_object_get(all, key);
	if (!fault) {
		fault = insert(all, key, new_fault(process, pin, message, length));
		if (all == watch->faults)
			print_fault(watch->out, fault);
	}
	add_integer(fault, "count", 1);
	free(key);
}

void watch_handle(struct watch *watch, struct watched_process *process,
		  const struct watch_message *message, size_t length)
{
	char number[24];
	json_t *pin;

	snprintf(number, sizeof(number), "%" PRIu64, message->pin);
	pin = json_object_get(process->pins, number);
	switch (message->event) {
	case WATCH_PINNED:
		add_pin(watch, process, number, message, length);
		break;
	case WATCH_UNPINNED:
		drop_pin(watch, pin);
		add_integer(json_object_get(pin, "site"), "count", -1);
		add_integer(json_object_get(pin, "site"), "bytes", -get_integer(pin, "bytes"));
		json_object_del(process->pins, number);
		break;
	case WATCH_DROPPED:
		drop_pin(watch, pin);
		break;
	case WATCH_USED:
	case WATCH_BLOCKED:
		add_fault(watch, process, pin, message, length);
		break;
	default:
		insert(watch->warnings, message->text, json_null());
	}
}

void watch_process_ended(struct watch *watch, struct watched_process *process)
{
	const char *number;
	json_t *pin;

	json_object_foreach(process->pins, number, pin)
		drop_pin(watch, pin);
	json_decref(process->pins);
}
