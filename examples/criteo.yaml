# Criteo's Kaggle log as published: tab-separated, with no header, ids or time.
#   coldrank train examples/criteo.yaml --data DIR -o RUN
data:
  train: train.txt*  # split 80/10/10 at random
  label: label
  csv:
    names: [
      label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13, C1, C2, C3, C4, C5, C6, C7, C8, C9, C10,
      C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26
    ]
# The columns are anonymous, so their division into context and item is arbitrary.
features:
  context:
    I1: number
    I2: number
    I3: number
    I4: number
    I5: number
    I6: number
    I7: number
    I8: number
    I9: number
    I10: number
    I11: number
    I12: number
    I13: number
  item:
    C1: category
    C2: category
    C3: category
    C4: category
    C5: category
    C6: category
    C7: category
    C8: category
    C9: category
    C10: category
    C11: category
    C12: category
    C13: category
    C14: category
    C15: category
    C16: category
    C17: category
    C18: category
    C19: category
    C20: category
    C21: category
    C22: category
    C23: category
    C24: category
    C25: category
    C26: category
