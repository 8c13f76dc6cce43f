# A LoRA fine-tune for LLaMA-Factory. Nothing in it is for safestep. See docs/recipes.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template: default
stage: sft
do_train: true
finetuning_type: lora
dataset_dir: data
dataset: alpaca_en_demo
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
max_steps: 4
output_dir: out
overwrite_output_dir: true
report_to: none
