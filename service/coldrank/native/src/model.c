/* Loading a plan: checking every step, laying out a worker's memory and packing the weights.
 *
 * The kernels check nothing, so whatever they rely on is established here or at the start of a run.
 */
#include "model.h"

#include <math.h>

enum {
    MAX_PARTS = 1 << 14,    /* steps, tensors or outputs */
    MAX_VALUES = 1 << 26,   /* floats in a worker's buffers */
    LARGE_LAYER = 2048,     /* weights; with fewer, converting the inputs costs more than a narrow type saves */
    ROW_ALIGNMENT = 32,     /* floats: the widest panel of any kernel */
};

static const char *const NO_MEMORY = "there is not enough memory";

static void *copy_of(const void *source, size_t count, size_t size) {
    void *copy = allocate(count, size);
    return copy && count ? memcpy(copy, source, count * size) : copy;
}

static bool within(int64_t start, int64_t count, int64_t size) {
    return start >= 0 && count >= 1 && start + count <= size;
}

static int64_t rows_of(const cr_tensor *tensor) { return tensor->bytes / (int64_t)row_bytes(tensor); }

static bool tensor_is_sound(const cr_tensor *tensor) {
    if (!within(tensor->side, 1, CR_PAIR + 1) || !within(tensor->type, 1, CR_INT32 + 1)) return false;
    if (!within(0, tensor->width, MAX_WIDTH)) return false;
    size_t alignment = row_bytes(tensor) / tensor->width;
    if (tensor->side != CR_CONSTANT) return true;
    return tensor->data && (uintptr_t)tensor->data % alignment == 0 && rows_of(tensor) >= 1;
}

/* The tensor that an argument names, if it is on this side (or any, for -1) and of integers or not as asked. */
static const cr_tensor *tensor_at(const cr_model *model, const step *self, int argument, int side, bool integers) {
    if (!within(self->arguments[argument], 1, model->tensor_count)) return NULL;
    const cr_tensor *tensor = &model->tensors[self->arguments[argument]];
    return (side < 0 || tensor->side == side) && (tensor->type == CR_INT32) == integers ? tensor : NULL;
}

/* The earlier step that an argument names. A step is shared only if all that it reads is. */
static const step *step_at(const cr_model *model, step *self, int argument) {
    if (!within(self->arguments[argument], 1, self - model->steps)) return NULL;
    const step *source = &model->steps[self->arguments[argument]];
    self->shared &= source->shared;
    return source;
}

static bool keys_are_sound(const cr_model *model, const step *self, int argument, int side) {
    const cr_tensor *keys = tensor_at(model, self, argument, side, true);
    return keys && within(self->arguments[argument + 1], self->arguments[argument + 2], keys->width);
}

static bool lookup_is_sound(const cr_model *model, const step *self) {
    bool whole = self->arguments[0] == -1; /* each candidate brings its whole codes */
    const cr_tensor *item = tensor_at(model, self, 1, whole ? CR_PAIR : CR_ITEM, true);
    const cr_tensor *user = whole ? item : tensor_at(model, self, 0, CR_USER, true);
    const cr_tensor *slots = tensor_at(model, self, 2, CR_CONSTANT, true);
    const cr_tensor *table = tensor_at(model, self, 3, CR_CONSTANT, false);
    if (!user || !item || !slots || !table || user->width != item->width || slots->width != 1) return false;
    int64_t count = rows_of(slots);
    return (count & (count - 1)) == 0 && count <= INT32_MAX && rows_of(table) <= INT32_MAX &&
           (int64_t)user->width * table->width == self->width;
}

static bool columns_are_sound(const cr_model *model, step *self) {
    for (int move = 0; move < self->count; move += 4) {
        const step *source = step_at(model, self, move);
        const int32_t *argument = self->arguments + move;
        if (!source || !within(argument[1], argument[3], source->width)) return false;
        if (!within(argument[2], argument[3], self->width)) return false;
    }
    return true;
}

static bool dense_is_sound(const cr_model *model, step *self) {
    const step *source = step_at(model, self, 0);
    const cr_tensor *weights = tensor_at(model, self, 1, CR_CONSTANT, false);
    if (!source || !weights || weights->type != CR_FLOAT32 || self->width < 2) return false;
    if (weights->width != self->width || rows_of(weights) != source->width) return false;
    for (int argument = 3; argument < self->count; argument++) {
        const step *addend = step_at(model, self, argument);
        if (!addend || addend->width != self->width) return false;
    }
    for (int64_t at = 0; at < (int64_t)source->width * self->width; at++)
        if (!isfinite(((const float *)weights->data)[at])) return false;
    return true;
}

static bool operands_are_sound(const cr_model *model, step *self) {
    for (int argument = 0; argument < self->count; argument++) {
        const step *source = step_at(model, self, argument);
        if (!source || (source->width != self->width && !(source->shared && source->width == 1))) return false;
    }
    return true;
}

/* It also works out whether the step is shared. */
static bool step_is_sound(const cr_model *model, step *self) {
    self->shared = self->operation != CR_LOOKUP && self->operation != CR_OVERLAP;
    if (!within(0, self->width, MAX_WIDTH)) return false;
    switch (self->operation) {
    case CR_READ: {
        const cr_tensor *tensor = self->count == 1 ? tensor_at(model, self, 0, -1, false) : NULL;
        self->shared = tensor && (tensor->side == CR_CONSTANT || tensor->side == CR_USER);
        return tensor && tensor->width == self->width;
    }
    case CR_LOOKUP: return self->count == 4 && lookup_is_sound(model, self);
    case CR_OVERLAP:
        return self->count == 6 && self->width == 1 && keys_are_sound(model, self, 0, CR_USER) &&
               keys_are_sound(model, self, 3, CR_ITEM) && (int64_t)self->arguments[2] * self->arguments[5] <= INT32_MAX;
    case CR_PRESENT: return self->count == 3 && self->width == 1 && keys_are_sound(model, self, 0, CR_USER);
    case CR_COLUMNS: return self->count % 4 == 0 && columns_are_sound(model, self);
    case CR_DENSE: return self->count >= 3 && dense_is_sound(model, self);
    case CR_DOT: {
        if (self->count != 2 || self->width != 1) return false;
        const step *left = step_at(model, self, 0), *right = step_at(model, self, 1);
        return left && right && left->width == right->width;
    }
    case CR_ADD: case CR_SUB: case CR_MUL: case CR_DIV: case CR_MIN: case CR_MAX:
        return self->count == 2 && operands_are_sound(model, self);
    case CR_ABS: case CR_LOG: case CR_RELU: case CR_SIGMOID:
        return self->count == 1 && operands_are_sound(model, self);
    default: return false;
    }
}

static void lay_out(cr_model *model, step *self) {
    size_t padded = round_up(self->width, ROW_ALIGNMENT);
    if (padded % 256 == 0) padded += LINE / sizeof(float); /* or a block's rows would share a few cache sets */
    self->stride = self->shared ? 0 : self->width == 1 ? 1 : padded;
    self->offset = model->value_count;
    model->value_count += round_up(self->shared ? padded : TILE * self->stride, LINE / sizeof(float)) + PADDING;
    if (self->operation == CR_LOOKUP) {
        self->ring = model->ring_count;
        model->ring_count += (size_t)LOOKAHEAD * TILE * model->tensors[self->arguments[1]].width;
    }
}

static bool pack_layer(cr_model *model, step *self) {
    const step *source = &model->steps[self->arguments[0]];
    bool large = !self->shared && (int64_t)source->width * self->width >= LARGE_LAYER;
    self->kernel = large ? model->path->large_layers : model->path->small_layers;
    self->layer.inputs = source->width;
    self->layer.nonnegative = source->operation == CR_RELU || (source->operation == CR_DENSE && source->arguments[2]);
    if (!self->kernel->pack(&self->layer, model->tensors[self->arguments[1]].data, self->width)) return false;
    size_t word_count = (size_t)TILE * self->layer.depth;
    if (word_count > model->word_count) model->word_count = word_count;
    if (!self->shared) model->blocks += (size_t)self->layer.panels * (TILE / self->kernel->block_rows);
    model->large_layers += large;
    return true;
}

static const char *fill(cr_model *model, const cr_step *steps) {
    for (int at = 0; at < model->tensor_count; at++) {
        const cr_tensor *tensor = &model->tensors[at];
        if (!tensor_is_sound(tensor)) return "a tensor has an impossible type or size";
        model->input_count += tensor->side != CR_CONSTANT;
        if (tensor->side == CR_ITEM) model->line_count += TILE * (1 + row_bytes(tensor) / LINE);
    }
    for (int at = 0; at < model->step_count; at++) {
        step *self = &model->steps[at];
        if (!within(0, steps[at].count, 16 * MAX_WIDTH)) return "a step has no arguments, or too many";
        *self = (step){.operation = steps[at].operation, .width = steps[at].width, .count = steps[at].count};
        if (!(self->arguments = copy_of(steps[at].arguments, self->count, sizeof(int32_t)))) return NO_MEMORY;
        if (!step_is_sound(model, self)) return "a step does not fit what it reads";
        lay_out(model, self);
        if (model->value_count > MAX_VALUES) return "the plan is too large";
        if (self->operation == CR_DENSE && !pack_layer(model, self)) return NO_MEMORY;
    }
    for (int at = 0; at < model->output_count; at++) {
        if (!within(model->outputs[at], 1, model->step_count)) return "an output names no step";
        model->output_width += model->steps[model->outputs[at]].width;
    }
    return NULL;
}

const char *cr_load(const char *path_name, const cr_tensor *tensors, int32_t tensor_count, const cr_step *steps,
                    int32_t step_count, const int32_t *outputs, int32_t output_count, cr_model **loaded) {
    const path *chosen = find_path(path_name);
    if (!chosen) return "this CPU cannot run that path";
    if (!within(0, tensor_count, MAX_PARTS) || !within(0, step_count, MAX_PARTS) || !within(0, output_count, MAX_PARTS))
        return "the plan is empty or too large";
    cr_model *model = allocate(1, sizeof *model);
    if (!model) return NO_MEMORY;
    pthread_mutex_init(&model->lock, NULL);
    model->path = chosen;
    model->tensor_count = tensor_count, model->step_count = step_count, model->output_count = output_count;
    model->tensors = copy_of(tensors, tensor_count, sizeof *tensors);
    model->outputs = copy_of(outputs, output_count, sizeof *outputs);
    model->steps = allocate(step_count, sizeof(step));
    const char *problem = model->tensors && model->outputs && model->steps ? fill(model, steps) : NO_MEMORY;
    if (problem)
        cr_free(model);
    else
        *loaded = model;
    return problem;
}

int32_t cr_large_layers(const cr_model *model) { return model->large_layers; }

void cr_free(cr_model *model) {
    for (int at = 0; model->steps && at < model->step_count; at++) {
        step *self = &model->steps[at];
        free(self->arguments), free(self->layer.weights), free(self->layer.scales), free(self->layer.starts);
    }
    free_workers(model);
    pthread_mutex_destroy(&model->lock);
    free(model->tensors), free(model->outputs), free(model->steps), free(model);
}
