// SPDX-License-Identifier: MIT
/*
 * safetensors does not say what a tensor is for, so this goes by the names that quantisers and
 * optimisers use. In "layers.0.proj.weight_scale", the module is "layers.0.proj." and the leaf is
 * "weight_scale". A name that ordinary weights have too, such as "scale", counts only next to a
 * quantised weight.
 *
 * Documentation/casts.rst lists the rules.
 */
#include <fnmatch.h>
#include <string.h>

#include "checkpoint/cast_exempt.h"
#include "tensor/dtype.h"

/* The tensor in which the Python package's save() describes a training state. */
#define STATE_STRUCTURE "libgmm.state"
#define SEPARATORS "./"
#define RELATED_MAX 1024

#define WORDS(...) ((const char *const[]){ __VA_ARGS__, NULL })

/* Returns whether @text, of @length bytes, is one of @words. A final '*' matches any rest. */
static bool is_one_of(const char *text, size_t length, const char *const *words)
{
	for (; *words; words++) {
		const char *word = *words;
		size_t same = 0;

		while (same < length && word[same] != '*' && word[same] == text[same])
			same++;
		if (word[same] == '*' || (!word[same] && same == length))
			return true;
	}
	return false;
}

static bool leaf_is(const char *leaf, const char *const *words)
{
	return is_one_of(leaf, strlen(leaf), words);
}

static bool has_component(const char *name, const char *const *words)
{
	for (size_t length;; name += length + 1) {
		length = strcspn(name, SEPARATORS);
		if (is_one_of(name, length, words))
			return true;
		if (!name[length])
			return false;
	}
}

static const char *leaf_of(const char *name)
{
	const char *leaf = name + strlen(name);

	while (leaf > name && leaf[-1] != '.' && leaf[-1] != '/')
		leaf--;
	return leaf;
}

static bool is_wide_float(const struct entry *entry)
{
	return dtype_is_cast_target(entry->dtype) && gmm_dtype_bits(entry->dtype) > 8;
}

/*
 * Returns whether some tensor's name is @name up to @end, followed by one of @endings. If @packed,
 * only integers and floats of at most 8 bits count.
 */
static bool has_related(const struct gmm_checkpoint *checkpoint, const char *name, const char *end,
			const char *const *endings, bool packed)
{
	char related[RELATED_MAX];
	size_t length = end - name;

	if (length >= sizeof(related))
		return false;
	memcpy(related, name, length);
	for (; *endings; endings++) {
		const struct entry *found;

		if (length + strlen(*endings) >= sizeof(related))
			continue;
		memcpy(related + length, *endings, strlen(*endings) + 1);
		found = checkpoint_entry(checkpoint, related);
		if (found && !(packed && is_wide_float(found)))
			return true;
	}
	return false;
}

/* bitsandbytes and HQQ can store packed bits under any floating dtype. */
static bool is_scaled_weight(const struct gmm_checkpoint *checkpoint, const struct entry *entry,
			     const char *leaf)
{
	const char *name = entry->name, *end = leaf + strlen(leaf);

	if (is_wide_float(entry))
		return !strcmp(leaf, "W_q") ||
		       has_related(checkpoint, name, end, WORDS(".absmax"), false);
	if (has_related(checkpoint, name, end,
			WORDS("_scale", "_scales", "_scale_inv", ".scale", ".absmax"), false))
		return true;
	return leaf_is(leaf, WORDS("weight*", "qweight", "kernel", "_data", "_weight_qdata")) &&
	       has_related(checkpoint, name, leaf,
			   WORDS("scale", "scales", "scale_inv", "scale_weight", "weight_scale",
				 "w_scale", "qscale_weight", "_scale", "_weight_scale"),
			   false);
}

static bool is_quantisation_parameter(const struct gmm_checkpoint *checkpoint,
				      const struct entry *entry, const char *leaf)
{
	const char *name = entry->name, *scale = strstr(leaf, "_scale");

	if (leaf_is(leaf,
		    WORDS("weight_scale*", "weight_global_scale", "weight_zero_point",
			  "input_scale*", "input_global_scale", "input_zero_point", "output_scale",
			  "activation_scale", "scale_inv", "scale_weight", "scale_input",
			  "scaled_fp8", "qscale_*", "q_scale", "k_scale", "v_scale", "kv_scale",
			  "prob_scale", "zero_point", "qzeros", "absmax", "nested_absmax",
			  "quant_map", "nested_quant_map", "_amax", "SCB")))
		return true;
	if (leaf_is(leaf, WORDS("weight", "bias")))
		return false;
	/* Such as "experts.down_proj_scale_inv" of "experts.down_proj", or "w.scale" of "w". */
	if ((scale && has_related(checkpoint, name, scale, WORDS("", "_blocks"), true)) ||
	    (leaf > name && has_related(checkpoint, name, leaf - 1, WORDS(""), true)))
		return true;
	/* Any other tensor in a module with a quantised weight helps to decode that weight. */
	return is_wide_float(entry) &&
	       (has_related(checkpoint, name, leaf,
			    WORDS("weight", "kernel", "codes", "_data", "_weight_qdata", "B"),
			    true) ||
		has_related(checkpoint, name, leaf,
			    WORDS("qweight", "q_weight", "weight_packed", "W_q", "trellis"),
			    false));
}

static bool is_optimiser_state(const struct entry *entry, const char *leaf)
{
	const char *name = entry->name, *slash = strrchr(entry->shard->source->name, '/');

	return has_component(name, WORDS("optimizer*", "optimiser*", "optim", "optim_state*",
					 "opt_state*", "param_groups", "exp_avg*", "max_exp_avg_sq",
					 "momentum_buffer", "square_avg", "lr_scheduler*")) ||
	       leaf_is(leaf, WORDS("step", "global_step", "acc_delta", "exp_inf", "grad_avg",
				   "mu_product", "row_var", "col_var", "adam_m", "adam_v")) ||
	       /* torch.optim numbers the parameters. */
	       (strstr(name, "state.") &&
		(!fnmatch("state.[0-9]*.*", name, 0) || !fnmatch("*.state.[0-9]*.*", name, 0))) ||
	       leaf_is(slash ? slash + 1 : entry->shard->source->name,
		       WORDS("optimizer.*", "optimizer_*", "optimizer-*"));
}

/* A training state can hold anything, so there only recognised weights are cast. */
static bool is_model_weight(const struct entry *entry, const char *leaf)
{
	return entry->ndim &&
	       (leaf_is(leaf, WORDS("weight", "bias", "weight_*", "bias_*", "in_proj_*")) ||
		(leaf > entry->name &&
		 is_one_of(entry->name, strcspn(entry->name, SEPARATORS),
			   WORDS("model", "model_state*", "state_dict", "module", "net"))));
}

/* The role of a tensor, judging by one of its names. */
enum tensor_role {
	ROLE_STATE = 1 << 0,
	ROLE_QUANTIZED = 1 << 1,
	ROLE_WEIGHT = 1 << 2,
};

static uint32_t role_of(const struct gmm_checkpoint *checkpoint, const struct entry *entry)
{
	const char *leaf = leaf_of(entry->name);

	if (is_optimiser_state(entry, leaf))
		return ROLE_STATE;
	if (is_scaled_weight(checkpoint, entry, leaf) ||
	    is_quantisation_parameter(checkpoint, entry, leaf))
		return ROLE_QUANTIZED;
	return !checkpoint_entry(checkpoint, STATE_STRUCTURE) || is_model_weight(entry, leaf) ?
		       ROLE_WEIGHT :
		       0;
}

void cast_exempt_note_views(struct gmm_checkpoint *checkpoint)
{
	for (size_t i = 0; i < checkpoint->entries.count; i++) {
		const struct entry *entry = checkpoint->entries.at[i];

		if (entry->view && dtype_is_cast_target(entry->dtype))
			checkpoint_at(checkpoint, entry->view->base->index)->view_roles |=
				role_of(checkpoint, entry);
	}
}

/* Tensors that share data share a dtype, so each of their names counts. */
static enum gmm_exemption exemption_of(const struct gmm_checkpoint *checkpoint,
				       const struct entry *entry)
{
	const struct entry *stored = entry->view ? entry->view->base : entry;
	uint32_t roles;

	if (!dtype_is_cast_target(stored->dtype))
		return GMM_EXEMPT_DTYPE;
	roles = (stored->unlisted ? 0 : role_of(checkpoint, stored)) | stored->view_roles;
	if (!roles || (roles & ROLE_STATE))
		return GMM_EXEMPT_STATE;
	return roles & ROLE_QUANTIZED ? GMM_EXEMPT_QUANTIZED : GMM_EXEMPT_NONE;
}

uint32_t cast_exempt_dtype(const struct gmm_checkpoint *checkpoint, const struct entry *entry,
			   uint32_t wanted)
{
	if (!wanted || wanted == entry->dtype || exemption_of(checkpoint, entry) != GMM_EXEMPT_NONE)
		return entry->dtype;
	return wanted;
}

int gmm_checkpoint_exemption(const struct gmm_checkpoint *checkpoint, size_t index,
			     uint32_t *exemption)
{
	const struct entry *entry;
	int ret;

	if (!exemption)
		return fail_null();
	ret = checkpoint_entry_at(checkpoint, index, &entry);
	if (!ret)
		*exemption = exemption_of(checkpoint, entry);
	return ret;
}
