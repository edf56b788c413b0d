# The 50 largest languages of FineWeb-2, streamed from the Hub. UniMax makes the shares as equal as the epoch cap allows,
# and the last tenth of the run favours the ten smallest languages. `open-llama plan` shows the result with no network.
# Sizes are the train split's UTF-8 bytes (huggingface/fineweb-2, fineweb2-language-distribution.csv), at a rough
# 4 bytes a token. Remove them to have them estimated with your tokenizer. For all of FineWeb-2's languages, drop
# `stages` and make the sources one entry: web: {path: HuggingFaceFW/fineweb-2, name: "{lang}"}
model:
  config:
    model_type: llama
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 22
    num_attention_heads: 32
    num_key_value_heads: 4
    tie_word_embeddings: true
tokenizer: {train: {vocab_size: 131072, max_bytes: 1000000000}}
training:
  output_dir: runs/fineweb2_unimax
  max_steps: 250000 # 524B tokens
  per_device_train_batch_size: 4
  save_steps: 1000
  save_total_limit: 3
data:
  seq_length: 2048
  global_batch_size: 1024
  mixture: {policy: unimax, max_epochs: 2}
  validation: {split: test}
  max_validation_documents: 200
  sources:
    rus_Cyrl: {path: HuggingFaceFW/fineweb-2, name: rus_Cyrl, size: 1600.03e9}
    cmn_Hani: {path: HuggingFaceFW/fineweb-2, name: cmn_Hani, size: 666.34e9}
    deu_Latn: {path: HuggingFaceFW/fineweb-2, name: deu_Latn, size: 413.70e9}
    jpn_Jpan: {path: HuggingFaceFW/fineweb-2, name: jpn_Jpan, size: 412.56e9}
    spa_Latn: {path: HuggingFaceFW/fineweb-2, name: spa_Latn, size: 361.79e9}
    fra_Latn: {path: HuggingFaceFW/fineweb-2, name: fra_Latn, size: 305.05e9}
    ita_Latn: {path: HuggingFaceFW/fineweb-2, name: ita_Latn, size: 198.44e9}
    por_Latn: {path: HuggingFaceFW/fineweb-2, name: por_Latn, size: 152.80e9}
    pol_Latn: {path: HuggingFaceFW/fineweb-2, name: pol_Latn, size: 115.97e9}
    nld_Latn: {path: HuggingFaceFW/fineweb-2, name: nld_Latn, size: 106.70e9}
    ind_Latn: {path: HuggingFaceFW/fineweb-2, name: ind_Latn, size: 93.59e9}
    vie_Latn: {path: HuggingFaceFW/fineweb-2, name: vie_Latn, size: 85.85e9}
    fas_Arab: {path: HuggingFaceFW/fineweb-2, name: fas_Arab, size: 81.77e9}
    arb_Arab: {path: HuggingFaceFW/fineweb-2, name: arb_Arab, size: 78.81e9}
    tur_Latn: {path: HuggingFaceFW/fineweb-2, name: tur_Latn, size: 76.37e9}
    tha_Thai: {path: HuggingFaceFW/fineweb-2, name: tha_Thai, size: 74.81e9}
    ukr_Cyrl: {path: HuggingFaceFW/fineweb-2, name: ukr_Cyrl, size: 68.41e9}
    ell_Grek: {path: HuggingFaceFW/fineweb-2, name: ell_Grek, size: 59.61e9}
    kor_Hang: {path: HuggingFaceFW/fineweb-2, name: kor_Hang, size: 57.29e9}
    ces_Latn: {path: HuggingFaceFW/fineweb-2, name: ces_Latn, size: 55.39e9}
    swe_Latn: {path: HuggingFaceFW/fineweb-2, name: swe_Latn, size: 54.48e9}
    hun_Latn: {path: HuggingFaceFW/fineweb-2, name: hun_Latn, size: 53.61e9}
    ron_Latn: {path: HuggingFaceFW/fineweb-2, name: ron_Latn, size: 49.98e9}
    nob_Latn: {path: HuggingFaceFW/fineweb-2, name: nob_Latn, size: 46.18e9}
    dan_Latn: {path: HuggingFaceFW/fineweb-2, name: dan_Latn, size: 40.46e9}
    bul_Cyrl: {path: HuggingFaceFW/fineweb-2, name: bul_Cyrl, size: 39.12e9}
    fin_Latn: {path: HuggingFaceFW/fineweb-2, name: fin_Latn, size: 38.39e9}
    hin_Deva: {path: HuggingFaceFW/fineweb-2, name: hin_Deva, size: 32.48e9}
    ben_Beng: {path: HuggingFaceFW/fineweb-2, name: ben_Beng, size: 23.36e9}
    slk_Latn: {path: HuggingFaceFW/fineweb-2, name: slk_Latn, size: 22.93e9}
    heb_Hebr: {path: HuggingFaceFW/fineweb-2, name: heb_Hebr, size: 18.45e9}
    lit_Latn: {path: HuggingFaceFW/fineweb-2, name: lit_Latn, size: 15.17e9}
    bos_Latn: {path: HuggingFaceFW/fineweb-2, name: bos_Latn, size: 13.20e9}
    slv_Latn: {path: HuggingFaceFW/fineweb-2, name: slv_Latn, size: 11.22e9}
    ekk_Latn: {path: HuggingFaceFW/fineweb-2, name: ekk_Latn, size: 10.96e9}
    cat_Latn: {path: HuggingFaceFW/fineweb-2, name: cat_Latn, size: 10.83e9}
    tam_Taml: {path: HuggingFaceFW/fineweb-2, name: tam_Taml, size: 9.92e9}
    hrv_Latn: {path: HuggingFaceFW/fineweb-2, name: hrv_Latn, size: 9.64e9}
    lvs_Latn: {path: HuggingFaceFW/fineweb-2, name: lvs_Latn, size: 8.96e9}
    zsm_Latn: {path: HuggingFaceFW/fineweb-2, name: zsm_Latn, size: 8.57e9}
    azj_Latn: {path: HuggingFaceFW/fineweb-2, name: azj_Latn, size: 7.22e9}
    srp_Cyrl: {path: HuggingFaceFW/fineweb-2, name: srp_Cyrl, size: 7.21e9}
    kat_Geor: {path: HuggingFaceFW/fineweb-2, name: kat_Geor, size: 6.77e9}
    npi_Deva: {path: HuggingFaceFW/fineweb-2, name: npi_Deva, size: 6.75e9}
    mar_Deva: {path: HuggingFaceFW/fineweb-2, name: mar_Deva, size: 6.06e9}
    mal_Mlym: {path: HuggingFaceFW/fineweb-2, name: mal_Mlym, size: 5.98e9}
    kaz_Cyrl: {path: HuggingFaceFW/fineweb-2, name: kaz_Cyrl, size: 5.55e9}
    urd_Arab: {path: HuggingFaceFW/fineweb-2, name: urd_Arab, size: 5.35e9}
    als_Latn: {path: HuggingFaceFW/fineweb-2, name: als_Latn, size: 4.88e9}
    mkd_Cyrl: {path: HuggingFaceFW/fineweb-2, name: mkd_Cyrl, size: 4.02e9}
  stages:
    - start_step: 225000
      weights: {
        rus_Cyrl: 1, cmn_Hani: 1, deu_Latn: 1, jpn_Jpan: 1, spa_Latn: 1,
        fra_Latn: 1, ita_Latn: 1, por_Latn: 1, pol_Latn: 1, nld_Latn: 1,
        ind_Latn: 1, vie_Latn: 1, fas_Arab: 1, arb_Arab: 1, tur_Latn: 1,
        tha_Thai: 1, ukr_Cyrl: 1, ell_Grek: 1, kor_Hang: 1, ces_Latn: 1,
        swe_Latn: 1, hun_Latn: 1, ron_Latn: 1, nob_Latn: 1, dan_Latn: 1,
        bul_Cyrl: 1, fin_Latn: 1, hin_Deva: 1, ben_Beng: 1, slk_Latn: 1,
        heb_Hebr: 1, lit_Latn: 1, bos_Latn: 1, slv_Latn: 1, ekk_Latn: 1,
        cat_Latn: 1, tam_Taml: 1, hrv_Latn: 1, lvs_Latn: 1, zsm_Latn: 1,
        azj_Latn: 3, srp_Cyrl: 3, kat_Geor: 3, npi_Deva: 3, mar_Deva: 3,
        mal_Mlym: 3, kaz_Cyrl: 3, urd_Arab: 3, als_Latn: 3, mkd_Cyrl: 3,
      }
