// dlib's side of dlib_models.py, which builds and runs it: ./a.out FOLDER_OF_MODELS FOLDER_FOR_RESULTS
// It writes each model's input tensor and outputs, and then makes one pass for each name that it reads.
// Only "detector" tiles its image into a pyramid.
#include <dlib/dnn.h>
using namespace dlib;

template <int N, int stride, class S> using pair_of = affine<con<N, 3, 3, 1, 1, relu<affine<con<N, 3, 3, stride, stride, S>>>>>;
template <int N, class S> using same = relu<add_prev1<pair_of<N, 1, tag1<S>>>>;
template <int N, class S> using down = relu<add_prev2<avg_pool<2, 2, 2, 2, skip1<tag2<pair_of<N, 2, tag1<S>>>>>>>;
template <int N, class S> using twice = same<N, same<N, S>>;
using stem = max_pool<3, 3, 2, 2, relu<affine<con<32, 7, 7, 2, 2, input_rgb_image_sized<150>>>>>;
using middle = twice<128, down<128, same<64, twice<64, down<64, same<32, twice<32, stem>>>>>>>;
using face_net = loss_metric<fc_no_bias<128, avg_pool_everything<down<256, twice<256, down<256, middle>>>>>>;

template <int N, int stride, class S> using unit = relu<affine<con<N, 5, 5, stride, stride, S>>>;
using shrunk = unit<32, 2, unit<32, 2, unit<16, 2, input_rgb_image_pyramid<pyramid_down<6>>>>>;
using detector = loss_mmod<con<1, 9, 9, 1, 1, unit<45, 1, unit<45, 1, unit<45, 1, shrunk>>>>>;

template <class Net>
std::function<void()> prepared(std::string model, std::string name, long count, long size, bool is_tiled = false) {
    auto net = std::make_shared<Net>();
    deserialize(model) >> *net;
    std::vector<matrix<rgb_pixel>> images(count, matrix<rgb_pixel>(size, size));
    for (long k = 0; k < count; ++k)
        for (long r = 0; r < size; ++r)
            for (long c = 0; c < size; ++c) images[k](r, c) = rgb_pixel((r * r / 16 + k) % 256, (3 * c + r) % 256, r * c / 8 % 256);
    auto x = std::make_shared<resizable_tensor>();
    net->to_tensor(images.begin(), images.end(), *x);
    if (!is_tiled) input_rgb_image().to_tensor(images.begin(), images.end(), *x);
    std::ofstream input(name + ".input"), out(name + ".txt");
    input.precision(9), out.precision(9);
    input << x->num_samples() << " " << x->k() << " " << x->nr() << " " << x->nc() << " ";
    for (float value : *x) input << value << " ";
    out << mat(net->subnet().forward(*x));
    return [=] { net->subnet().forward(*x); };
}

int main(int, char** arguments) {
    std::string models = arguments[1], results = arguments[2], face = models + "/dlib_face_recognition_resnet_model_v1.dat";
    std::string finder = models + "/mmod_human_face_detector.dat";
    std::map<std::string, std::function<void()>> passes = {
        {"face", prepared<face_net>(face, results + "/face", 1, 150)},
        {"faces", prepared<face_net>(face, results + "/faces", 16, 150)},
        {"detector", prepared<detector>(finder, results + "/detector", 1, 250, true)},
        {"scores", prepared<detector>(finder, results + "/scores", 1, 100)},
    };
    for (std::string name; std::cout << "ready" << std::endl, std::cin >> name;) passes.at(name)();
}
