/* SPDX-License-Identifier: GPL-2.0 */
#ifndef GMM_PIN_H
#define GMM_PIN_H

#include <linux/types.h>

struct gmm_pin;

/**
 * struct gmm_survey - what the mappings under a range are
 * @pinnable: A pin would not change what the process reads there.
 * @has_shared: At least one is shared.
 * @has_private: At least one is private.
 */
struct gmm_survey {
	bool pinnable;
	bool has_shared;
	bool has_private;
};

int gmm_survey(unsigned long start, unsigned long end, struct gmm_survey *survey);
struct gmm_pin *gmm_pin_create(unsigned long start, unsigned long end, bool write);
struct gmm_pin *gmm_pin_get(struct gmm_pin *pin);
void gmm_pin_put(struct gmm_pin *pin);
int gmm_pin_compare(const struct gmm_pin *pin, unsigned long start, unsigned long end);

#endif /* GMM_PIN_H */
