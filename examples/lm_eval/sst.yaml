# SST-2 for lm-evaluation-harness, from a folder `sst2` whose rows hold a `sentence` and a `label` of 0 or 1.
task: sst
dataset_path: json
dataset_kwargs:
  data_files:
    train: sst2/train.jsonl
    test: sst2/test.jsonl
fewshot_split: train
test_split: test
output_type: multiple_choice
doc_to_text: sentence
doc_to_target: label
doc_to_choice: [negative, positive]
target_delimiter: ""
metric_list:
  - metric: acc
