# Avazu's Kaggle log as published.
#   coldrank train examples/avazu.yaml --data DIR -o RUN
data:
  train: train*  # train.gz or train.csv, split 80/10/10 by time
  label: click
  time: hour  # YYMMDDHH
  ignore: [id]  # a row id
features:
  user:
    device_id: category
    device_ip: category
    device_model: category
    device_type: category
    device_conn_type: category
  context:
    C1: category
    banner_pos: category
    site_id: category
    site_domain: category
    site_category: category
    app_id: category
    app_domain: category
    app_category: category
  item:  # anonymous; taken here to describe the ad
    C14: category
    C15: category
    C16: category
    C17: category
    C18: category
    C19: category
    C20: category
    C21: category
