# KuaiRand-Pure as its publisher ships it; DIR is the data folder of the archive. The files may be gzipped.
#   coldrank train examples/kuairand-pure.yaml --data DIR -o RUN
data:
  train: log_standard_*_pure.csv*  # split 80/10/10 by time
  users: user_features_pure.csv*
  items: video_features_basic_pure.csv*
  user_id: user_id
  item_id: video_id
  label: is_click
  time: time_ms
  ignore:
    # Outcomes of the impression
    - is_like
    - is_follow
    - is_comment
    - is_forward
    - is_hate
    - long_view
    - play_time_ms
    - profile_stay_time
    - comment_stay_time
    - is_profile_enter
    # Repeats of time_ms and video_duration
    - date
    - duration_ms
    # Constant
    - is_rand
    - is_lowactive_period
    - visible_status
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
    hourmin: category
  item:
    video_id: category
    author_id: category
    video_type: category
    upload_dt: category
    upload_type: category
    music_id: category
    music_type: category
    video_duration: number
    server_width: number
    server_height: number
    tag: {kind: list, separator: ","}
  cross:
    tab_tag: {combine: [tab, tag]}
    user_tag_clicks: {counter: [user_id, tag]}
