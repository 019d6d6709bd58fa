# MovieLens-1M, prepared as docs/data.md describes.
#   coldrank train examples/movielens.yaml --data DIR -o RUN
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
features:
  user:
    user_id: category
    gender: category
    age: category
    occupation: category
    zip: category
    liked_genres: {history: genres}
  item:
    item_id: category
    year: number
    genres: list
    movie_likes: {counter: [item_id]}
  cross:
    gender_genre: {combine: [gender, genres]}
    age_genre: {combine: [age, genres]}
    likes_genre: {match: [liked_genres, genres]}
    user_genre_likes: {counter: [user_id, genres]}
