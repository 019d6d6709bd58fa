# KuaiRand-Pure, prepared as docs/data.md describes.
#   coldrank train examples/kuairand.yaml --data DIR -o RUN
data:
  train: train.parquet
  valid: valid.parquet
  test: test.parquet
  users: users.parquet
  items: items.parquet
  user_id: user_id
  item_id: item_id
  label: label
  time: time
  ignore: [is_lowactive_period, visible_status]  # constant
features:
  user:
    user_id: category
    user_active_degree: category
    is_live_streamer: category
    is_video_author: category
    follow_user_num: number
    fans_user_num: number
    friend_user_num: number
    register_days: number
    follow_user_num_range: category
    fans_user_num_range: category
    friend_user_num_range: category
    register_days_range: category
    onehot_feat0: category
    onehot_feat1: category
    onehot_feat2: category
    onehot_feat3: category
    onehot_feat4: category
    onehot_feat5: category
    onehot_feat6: category
    onehot_feat7: category
    onehot_feat8: category
    onehot_feat9: category
    onehot_feat10: category
    onehot_feat11: category
    onehot_feat12: category
    onehot_feat13: category
    onehot_feat14: category
    onehot_feat15: category
    onehot_feat16: category
    onehot_feat17: category
    clicked_tags: {history: tag}
  context:
    tab: category
    hour: category
  item:
    item_id: category
    author_id: category
    video_type: category
    upload_dt: category
    upload_type: category
    music_id: category
    music_type: category
    video_duration: number
    server_width: number
    server_height: number
    tag: list
  cross:
    tab_tag: {combine: [tab, tag]}
    user_tag_clicks: {counter: [user_id, tag]}
