/* SPDX-License-Identifier: MIT */
/* Embeds FILE between the symbols NAME_image and NAME_image_end. */
#define PASTE(a, b) a##b
#define SYMBOL(name, suffix) PASTE(name, suffix)

	.section .rodata
	.balign 16
	.globl SYMBOL(NAME, _image), SYMBOL(NAME, _image_end)
	.hidden SYMBOL(NAME, _image), SYMBOL(NAME, _image_end)
SYMBOL(NAME, _image):
	.incbin FILE
SYMBOL(NAME, _image_end):

	.section .note.GNU-stack, "", %progbits
